"""Gives each beam its parent's rows, in place."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops import _movement, _native
from jaxops._primitive import Op
from jaxops._signature import Signature, axis_names


def reorder(x: jax.Array, parents: jax.Array, axis: int = 0) -> jax.Array:
    """`parents` is `[batch, beams]`, and so is `x` from `axis` on."""
    if x.size == 0 or parents.shape[1] == 1:
        return x
    return _movement.on_key_data(lambda data: reorder_op(data, parents, axis=axis)[0], x)


def _signature(x: Any, parents: Any, *, axis: int) -> Signature:
    outer, row = axis_names("outer", axis), axis_names("row", x.ndim - axis - 2)
    axes = (*outer, "item", "beams", *row)
    return Signature([axes, ("item", "beams")], [axes], [x.dtype], {}, (*outer, "item", *row))


def _reference(x: jax.Array, parents: jax.Array, *, axis: int) -> Sequence[jax.Array]:
    picks = jnp.expand_dims(parents, (*range(axis), *range(axis + 2, x.ndim)))
    return [jnp.take_along_axis(x, picks, axis + 1, mode="clip")]


reorder_op = Op(
    "reorder",
    _signature,
    _reference,
    attributes=lambda x, parents, *, axis: {"axis": axis},
    has_kernel=_movement.can_copy,
    has_cuda_kernel=lambda x, parents, axis: parents.shape[1] <= _native.cpu.MAX_REORDERED_BEAMS,
    aliases={0: 0},
    auto_partitionable=lambda *operands, **params: False,
    follows_partitioner=True,
)
