"""What the ops that only move data, and their transposes, have in common."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def on_key_data(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Applies `function` to `x`, or if `x` holds PRNG keys, to their data and its last axis."""
    if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return function(x)
    return jax.random.wrap_key_data(function(jax.random.key_data(x)), impl=jax.random.key_impl(x))


def can_copy(x: Any, *others: Any, **params: Any) -> bool:
    """XLA packs elements narrower than a byte."""
    return x.dtype == np.bool_ or jax.dtypes.itemsize_bits(x.dtype) >= 8


def can_add(x: Any, *others: Any, **params: Any) -> bool:
    return x.dtype.itemsize > 1


def for_adding(x: jax.Array) -> jax.Array:
    return x.astype(np.float32) if x.dtype.itemsize < 4 else x


def float_parts(dtype: np.dtype) -> tuple[int, int]:
    """How many floats the kernels add for each element, and their size."""
    parts = 2 if dtype.kind == "c" else 1
    return parts, dtype.itemsize // parts
