"""`jax.export`. Run as a script, this writes to its argument a program for tests/data."""

import functools
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from op_table import SAMPLES, TREE, assert_close, gradient, search
from support import all_ops

import jaxops
from jaxops import _native

STORED = sorted((Path(__file__).parent / "data").glob("*.exported"))
every_op = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)


def serialized(function, *args, **options):
    checks = jaxops.export_allowlist()
    return jax.export.export(jax.jit(function), disabled_checks=checks, **options)(
        *args
    ).serialize()


def load(path):
    return jax.export.deserialize(bytearray(path.read_bytes()))


@every_op
def test_round_trip_with_a_symbolic_batch(sample):
    (batch,) = jax.export.symbolic_shape("batch")
    args, types = sample.args(), []
    for x, axis in zip(args, sample.in_axes, strict=True):
        shape = [batch if i == axis else size for i, size in enumerate(x.shape)]
        types.append(jax.ShapeDtypeStruct(shape, x.dtype))
    loaded = jax.export.deserialize(serialized(sample.function, *types))
    if jax.default_backend() == "cpu":
        assert "@jaxops_" in loaded.mlir_module()
    fewer = [
        x if axis is None else x.take(jnp.arange(3), axis)
        for x, axis in zip(args, sample.in_axes, strict=True)
    ]
    for given in (args, fewer):
        assert_close(loaded.call(*given), sample.function(*given))


def test_caches_and_trees_can_be_arguments_and_results():
    def function(cache, tree):
        rows = jnp.ones((1, 2, 8))
        found = search(jnp.ones((1, 7)), jnp.array([[2]]), allowed=tree)
        return jaxops.decode_attention(rows, cache, rows, rows), found

    args = jaxops.kv_cache(*np.ones((2, 1, 3, 2, 8), np.float32), capacity=2), TREE
    assert_close(jax.export.deserialize(serialized(function, *args)).call(*args), function(*args))


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_a_stored_program_gives_its_stored_answers(path):
    assert_close(*load(path).call())


def test_the_stored_programs_hold_every_custom_call():
    text = "".join(load(path).mlir_module() for path in STORED)
    assert set(re.findall(r"custom_call @(jaxops_\w+)", text)) == set(_native.cpu.handlers())


def program_with_its_answers():
    def results():
        samples = SAMPLES.values()
        forward = [sample.function(*sample.args()) for sample in samples]
        return forward, [gradient(x, *x.args()) for x in samples if x.differentiable]

    with pytest.MonkeyPatch.context() as patch:
        for op in all_ops():
            patch.setattr(op, "has_kernel", lambda *operands, **params: False)
        answers = jax.device_get(results())
    jax.clear_caches()
    # Source locations would put this machine's paths in the file.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    return serialized(lambda: (results(), answers), platforms=["cpu", "cuda"])


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(program_with_its_answers())
