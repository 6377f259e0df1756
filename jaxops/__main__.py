"""Prints which kernels this install has, and which it will use."""

from importlib import metadata

import jax

from jaxops import _native


def main() -> None:
    cpu, cuda = _native.cpu, _native.cuda
    print(f"jaxops {metadata.version('jaxops')}, jax {jax.__version__}")
    print(f"CPU kernels:  {cpu.instruction_set()} (available: {', '.join(cpu.instruction_sets())})")
    if cuda:
        major, minor = divmod(cuda.RUNTIME_VERSION // 10, 100)
        print(f"CUDA kernels: built with CUDA {major}.{minor}, architectures {cuda.ARCHITECTURES}")
    else:
        print(f"CUDA kernels: not built. {_native.HOW_TO_GET_CUDA}")

    device = jax.devices()[0]
    if device.platform == "cpu":
        used = f"the {cpu.instruction_set()} kernels"
    elif cuda and "cuda" in device.client.platform_version:
        used = "the CUDA kernels"
    else:
        used = "plain JAX, with no native kernels"
    print(f"Default device: {device.device_kind}, which will use {used}")


if __name__ == "__main__":
    main()
