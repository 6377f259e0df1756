"""top_k."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxops import _checks, _native
from jaxops._primitive import Op
from jaxops._signature import Signature


def top_k(
    x: ArrayLike, k: int, *, axis: int = -1, largest: bool = True
) -> tuple[jax.Array, jax.Array]:
    """Returns the `k` largest (or smallest) values along `axis`, and their int32 indices.

    Values come sorted, and the lower index comes first among equals. Floats are in IEEE total
    order: +NaN > +inf > +0 > -0 > -inf > -NaN. The default is `lax.top_k`, bit for bit.
    """
    return _top_k(
        _checks.array("x", x),
        _checks.static_int("k", k, 0),
        _checks.static_int("axis", axis),
        _checks.static_bool("largest", largest),
    )


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _top_k(x: jax.Array, k: int, axis: int, largest: bool) -> tuple[jax.Array, jax.Array]:
    x = _checks.numbers("x", x)
    axis = _checks.axis_of("axis", axis, "x", x.shape)
    _checks.indexable(f"the length of x along axis {axis}", x.shape[axis])
    if k > x.shape[axis]:
        raise ValueError(f"k must be at most {x.shape[axis]}, the length of x's axis, got {k}")
    values, indices = top_k_op(
        jnp.moveaxis(x, axis, -1), batch_rank=x.ndim - 1, k=k, largest=largest
    )
    return jnp.moveaxis(values, -1, axis), jnp.moveaxis(indices, -1, axis)


def _signature(x: Any, *, k: int, largest: bool) -> Signature:
    return Signature([("n",)], [("k",), ("k",)], [x.dtype, np.int32], {"k": k})


def _reference(x: jax.Array, *, k: int, largest: bool) -> Sequence[jax.Array]:
    rank = x
    if jnp.issubdtype(x.dtype, jnp.floating):
        bits = lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))
        rank = jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
    _, indices = lax.top_k(rank if largest else ~rank, k)
    return _selected((None, indices), x)


def _selected(results: Any, x: jax.Array, **params: Any) -> Sequence[jax.Array]:
    _, indices = results
    if indices.size == 0:
        return x[:0], indices
    return x.at[indices].get(mode="promise_in_bounds", unique_indices=True), indices


top_k_op = Op(
    "top_k",
    _signature,
    _reference,
    attributes=lambda x, *, k, largest: {"largest": largest},
    cuda_workspace_bytes=lambda x, *, k, largest: _native.cpu.top_k_workspace(
        x.size, k, x.dtype.itemsize
    ),
)
top_k_op.differentiate_as(_selected)
