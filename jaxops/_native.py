"""Loads the compiled modules and registers their custom calls with XLA."""

import importlib
import importlib.util
import os
import re

import jax
import jaxlib

HOW_TO_GET_CUDA = (
    "To get them, reinstall jaxops with JAXOPS_CUDA=ON, or JAXOPS_CUDA=PYPI if you have no nvcc."
)

cpu = importlib.import_module("jaxops._cpu")
cuda = importlib.import_module("jaxops._cuda") if importlib.util.find_spec("jaxops._cuda") else None


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _register() -> None:
    # Registering a handler from newer headers would stop all of JAX from initialising.
    if _release(jaxlib.__version__) < _release(cpu.JAXLIB_VERSION):
        raise ImportError(
            f"jaxops was built against jaxlib {cpu.JAXLIB_VERSION} and cannot run on the older "
            f"jaxlib {jaxlib.__version__}. Upgrade JAX, or reinstall jaxops with build isolation."
        )
    if instruction_set := os.environ.get("JAXOPS_CPU_ISA"):
        cpu.use_instruction_set(instruction_set)
    if cuda:
        cuda.act_as_sm86(os.environ.get("JAXOPS_CUDA_PORTABLE") == "1")
    for target, handler in cpu.handlers().items():
        jax.ffi.register_ffi_target(target, handler, platform="cpu")
        jax.ffi.register_ffi_target_as_batch_partitionable(target)
    for target, handler in (cuda.handlers() if cuda else {}).items():
        jax.ffi.register_ffi_target(target, handler, platform="CUDA")


_register()
