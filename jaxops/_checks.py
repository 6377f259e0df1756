"""Argument checks and conversions. Each error names the argument, what it got and what it needs."""

import math
import operator
from collections.abc import Sequence, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

FLOATS = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))
INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
INT32_MAX = 2**31 - 1
# Building a union would take a large part of an eager call's time.
_ARRAYS = jax.Array, np.ndarray, np.generic, int, float, complex


def static_int(name: str, value: Any, low: int | None = None, high: int | None = None) -> int:
    """Returns `value`, which must be an integer known at trace time, within [low, high]."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be a static integer, got {value!r}")
    if low is not None and number < low:
        raise ValueError(f"{name} must be at least {low}, got {number}")
    if high is not None and number > high:
        raise ValueError(f"{name} must be at most {high}, got {number}")
    return number


def static_ints(name: str, value: Any) -> tuple[int, ...]:
    """One static integer or several, none negative."""
    several = isinstance(value, (tuple, Sequence, Set)) or getattr(value, "ndim", 0) == 1
    return tuple([static_int(name, each, 0) for each in (value if several else [value])])


def static_real(name: str, value: Any) -> float:
    if getattr(value, "shape", None) == () and not isinstance(value, jax.core.Tracer):
        value = value.item()
    if not isinstance(value, (int, float)) or isinstance(value, bool):
        raise TypeError(f"{name} must be a static number, got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def static_bool(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def axis_of(name: str, axis: int, array_name: str, shape: tuple[int, ...]) -> int:
    """Returns `axis` counted from the front."""
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"{name} must be an axis of {array_name}, of shape {shape}, got {axis}")
    return axis % len(shape)


def array(name: str, value: Any) -> Any:
    """Checks `value` before jit sees it, because jit's own error does not say what is needed."""
    if not isinstance(value, _ARRAYS):
        try:
            return jnp.asarray(value)
        except TypeError, ValueError:
            raise TypeError(f"{name} must be an array, got {type(value).__name__}") from None
    return value


def floats(name: str, value: ArrayLike) -> jax.Array:
    return _of_dtype(name, value, FLOATS, "float32, bfloat16, float16 or float64")


def float_dtype(name: str, value: Any) -> np.dtype:
    try:
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(value))
    except TypeError:
        dtype = None
    if dtype is None or dtype not in FLOATS:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {value!r}")
    return dtype


def integers(name: str, value: ArrayLike) -> jax.Array:
    return _of_dtype(name, value, INTEGERS, "an integer dtype")


def numbers(name: str, value: ArrayLike) -> jax.Array:
    return _of_dtype(
        name, value, FLOATS + INTEGERS, "a float or integer dtype of 16 to 64 bits, int8 or uint8"
    )


def booleans(name: str, value: ArrayLike) -> jax.Array:
    return _of_dtype(name, value, (np.dtype(bool),), "dtype bool")


def _of_dtype(name: str, value: ArrayLike, dtypes: tuple[np.dtype, ...], wanted: str) -> jax.Array:
    value = jnp.asarray(value)
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have {wanted}, got {value.dtype}")
    return value


def shaped(name: str, value: jax.Array, shape: tuple[int, ...], meaning: str) -> jax.Array:
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {shape} ({meaning}), got {value.shape}")
    return value


def broadcastable(name: str, value: jax.Array, shape: tuple[int, ...], meaning: str) -> jax.Array:
    """Returns `value` with the rank of `shape`, but still its own size."""
    pairs = zip(reversed(value.shape), reversed(shape), strict=False)
    if value.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(f"{name} must broadcast to {shape} ({meaning}), got shape {value.shape}")
    return jnp.expand_dims(value, tuple(range(len(shape) - value.ndim)))


def indexable(name: str, size: Any, limit: int = INT32_MAX) -> None:
    if isinstance(size, int) and size > limit:
        raise ValueError(f"{name} must be at most {limit} for int32 indices, got {size}")


def saturate(values: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Converts integers, keeping those that do not fit out of range rather than wrapping them."""
    source, target = jnp.iinfo(values.dtype), jnp.iinfo(dtype)
    if source.max > target.max:
        low, high = np.array([max(source.min, target.min), target.max], values.dtype)
        values = jnp.clip(values, low, high)
    return values.astype(dtype)


def real_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype that arithmetic on floats of `dtype` is done in."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)
