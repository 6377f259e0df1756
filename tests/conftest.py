"""Tests run on JAX's default device: the GPU if there is one, and else each CPU instruction set."""

import os

# Parallel workers share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
import pytest
from support import all_ops

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def plain_jax(monkeypatch):
    """Makes every op lower its reference, as on a platform without kernels."""
    for op in all_ops():
        monkeypatch.setattr(op, "has_kernel", lambda *operands, **params: False)
    jax.clear_caches()
    yield
    jax.clear_caches()
