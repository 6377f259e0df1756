"""top_k."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxops import _checks, _native
from jaxops._primitive import Op
from jaxops._sharding import Shards
from jaxops._signature import Signature


def top_k(
    x: ArrayLike, k: int, *, axis: int = -1, largest: bool = True, axis_name: Hashable | None = None
) -> tuple[jax.Array, jax.Array]:
    """Returns the `k` largest (or smallest) values along `axis`, and their int32 indices.

    Values come sorted, and the lower index comes first among equals. Floats are in IEEE total
    order: +NaN > +inf > +0 > -0 > -inf > -NaN. The default is `lax.top_k`, bit for bit.

    Inside `shard_map`, `axis_name` names the mesh axes that divide `axis`.
    """
    return _top_k(
        _checks.array("x", x),
        _checks.static_int("k", k, 0),
        _checks.static_int("axis", axis),
        _checks.static_bool("largest", largest),
        axis_name,
    )


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _top_k(
    x: jax.Array, k: int, axis: int, largest: bool, axis_name: Any
) -> tuple[jax.Array, jax.Array]:
    x = _checks.numbers("x", x)
    axis = _checks.axis_of("axis", axis, "x", x.shape)
    shards = None if axis_name is None else Shards.of("axis_name", axis_name, x.shape[axis])
    n = shards.size if shards else x.shape[axis]
    _checks.indexable(f"the length of x along axis {axis}", n)
    if k > n:
        raise ValueError(f"k must be at most {n}, the length of x's axis, got {k}")
    values, indices = top_k_op(
        jnp.moveaxis(x, axis, -1), batch_rank=x.ndim - 1, shards=shards, k=k, largest=largest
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


def _across_shards(shards: Shards, x: jax.Array, *, k: int, largest: bool) -> Sequence[jax.Array]:
    if jnp.issubdtype(x.dtype, jnp.floating):
        ones = np.iinfo(f"u{x.dtype.itemsize}")
        worst = np.array(ones.max if largest else ones.max // 2, ones.dtype).view(x.dtype)
    else:
        limits = np.iinfo(x.dtype)
        worst = np.array(limits.min if largest else limits.max, x.dtype)
    # Padding comes last, so it loses even its ties.
    values, indices = top_k_op(shards.fill_padding(x, worst), k=min(k, len(x)), largest=largest)
    values, picks = top_k_op(shards.concatenate(values), k=k, largest=largest)
    indices = shards.concatenate(indices + shards.first_position(len(x)))
    return values, _selected((None, picks), indices)[0]


top_k_op = Op(
    "top_k",
    _signature,
    _reference,
    attributes=lambda x, *, k, largest: {"largest": largest},
    cuda_workspace_bytes=lambda x, *, k, largest: _native.cpu.top_k_workspace(
        x.size, k, x.dtype.itemsize
    ),
    follows_partitioner=True,
    split=("n", _across_shards),
)
top_k_op.differentiate_as(_selected)
