import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxops import _native


def python(*args, **env):
    return subprocess.run(
        [sys.executable, *args], capture_output=True, text=True, env=os.environ | env
    )


def test_the_report_names_the_kernels_in_use():
    report = python("-m", "jaxops").stdout
    used = "CUDA" if jax.default_backend() == "gpu" else _native.cpu.instruction_set()
    assert f"will use the {used} kernels" in report
    assert ("CUDA kernels: built" in report) == bool(_native.cuda)


def test_an_instruction_set_can_be_forced():
    slowest = _native.cpu.instruction_sets()[0]
    assert f"CPU kernels:  {slowest}" in python("-m", "jaxops", JAXOPS_CPU_ISA=slowest).stdout
    assert "JAXOPS_CPU_ISA must be one of" in python("-m", "jaxops", JAXOPS_CPU_ISA="mmx").stderr


def test_a_jaxlib_older_than_the_build_is_refused(monkeypatch):
    monkeypatch.setattr("jaxlib.__version__", "0.9.11")
    with pytest.raises(ImportError, match=r"cannot run on the older jaxlib 0\.9\.11"):
        _native._register()


def test_a_handler_refuses_buffers_that_do_not_fit():
    results = [jax.ShapeDtypeStruct((9,), np.float32), jax.ShapeDtypeStruct((9,), np.int32)]
    call = jax.ffi.ffi_call("jaxops_top_k", results)
    with pytest.raises(Exception, match="jaxops_top_k: k exceeds the row length"):
        jax.block_until_ready(
            call(np.zeros(4, np.float32), batch_rank=np.int64(0), largest=np.int64(1))
        )
