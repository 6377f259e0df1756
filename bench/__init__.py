"""Benchmarks of jaxops beside its peers."""

import os

# PyTorch needs some of the GPU too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
