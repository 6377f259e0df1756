"""Gives each beam its parent's rows, in place."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops import _movement, _native
from jaxops._primitive import Op
from jaxops._signature import Signature, axis_names


def reorder(x: jax.Array, parents: jax.Array, axis: int = 0) -> jax.Array:
    """`parents` is `[batch, beams]`, and `x` has `batch * beams` rows along `axis`."""
    if x.size == 0 or parents.shape[1] == 1:
        return x
    # XLA would copy an array that is reshaped on its way to an op that overwrites it.
    params: dict[str, Any] = {"axis": axis, "beams": parents.shape[1]}
    return _movement.on_key_data(lambda data: reorder_op(data, parents.ravel(), **params)[0], x)


def _signature(x: Any, parents: Any, *, axis: int, beams: int) -> Signature:
    axes = (*axis_names("outer", axis), "rows", *axis_names("inner", x.ndim - axis - 1))
    return Signature(
        [axes, ("rows",)], [axes], [x.dtype], independent=axes, granules={"rows": beams}
    )


def _reference(x: jax.Array, parents: jax.Array, *, axis: int, beams: int) -> Sequence[jax.Array]:
    split = x.reshape(*x.shape[:axis], -1, beams, *x.shape[axis + 1 :])
    picks = jnp.expand_dims(
        parents.reshape(-1, beams), (*range(axis), *range(axis + 2, split.ndim))
    )
    return [jnp.take_along_axis(split, picks, axis + 1, mode="clip").reshape(x.shape)]


reorder_op = Op(
    "reorder",
    _signature,
    _reference,
    attributes=lambda *operands, **params: params,
    has_kernel=_movement.can_copy,
    has_cuda_kernel=lambda *operands, axis, beams: beams <= _native.cpu.MAX_REORDERED_BEAMS,
    aliases={0: 0},
    auto_partitionable=lambda *operands, **params: False,
    follows_partitioner=True,
)
