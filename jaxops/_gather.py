"""gather, and the scatter-add that is its transpose."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops import _checks, _movement, _native
from jaxops._primitive import Op
from jaxops._signature import Axes, Signature, axis_names


def gather(x: ArrayLike, indices: ArrayLike, axis: int | None = 0) -> jax.Array:
    """Takes elements of `x` along `axis`, as `jnp.take` does.

    Negative indices wrap. Those out of range give NaN for floats, the lowest value for signed
    integers, the highest for unsigned ones, and True for booleans. `axis=None` flattens `x` first.
    The gradient adds up repeated indices, with the same bits on every run.
    """
    axis = axis if axis is None else _checks.static_int("axis", axis)
    return _gather(_checks.array("x", x), _checks.array("indices", indices), axis)


@functools.partial(jax.jit, static_argnums=2)
def _gather(x: jax.Array, indices: jax.Array, axis: int | None) -> jax.Array:
    if axis is None:
        x, axis = x.ravel(), 0
    axis = _checks.axis_of("axis", axis, "x", x.shape)
    indices = _checks.integers("indices", indices)
    # The kernels read int32 and int64.
    narrow = indices.dtype.itemsize < 4 or indices.dtype == np.int32
    dtype = np.dtype(np.int32) if narrow else jax.dtypes.canonicalize_dtype(np.int64)
    if indices.dtype == np.uint32 and dtype == np.int32:
        _checks.indexable("without jax_enable_x64, the axis for uint32 indices", x.shape[axis])
    return gather_per_item(x, _checks.saturate(indices, dtype), batch_rank=0, axis=axis)


def gather_per_item(x: jax.Array, indices: jax.Array, *, batch_rank: int, axis: int) -> jax.Array:
    """`gather` for operands with the same leading batch axes. `axis` counts from after them."""
    params: dict[str, Any] = {"batch_rank": batch_rank, "axis": axis, "fill_zero": False}
    return _movement.on_key_data(lambda data: gather_op(data, indices, **params)[0], x)


def _axes(axis: int, index_rank: int, row_rank: int) -> tuple[Axes, Axes, Axes]:
    """The axes of the table, the indices and the picked rows."""
    outer, row = axis_names("outer", axis), axis_names("row", row_rank)
    picks = axis_names("pick", index_rank)
    return (*outer, "n", *row), picks, outer + picks + row


def _fill(dtype: np.dtype, fill_zero: bool) -> np.ndarray:
    if fill_zero or dtype == np.bool_:
        return np.array(not fill_zero).astype(dtype)
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.array(np.nan).astype(dtype)
    limits = jnp.iinfo(dtype)
    return np.array(limits.min or limits.max, dtype)


def _gather_signature(x: Any, indices: Any, *, axis: int, fill_zero: bool) -> Signature:
    table, picks, picked = _axes(axis, indices.ndim, x.ndim - axis - 1)
    return Signature([table, picks], [picked], [x.dtype], independent=picked)


def _gather_reference(
    x: jax.Array, indices: jax.Array, *, axis: int, fill_zero: bool
) -> Sequence[jax.Array]:
    fill = _fill(x.dtype, fill_zero)
    if x.shape[axis] == 0:
        return [jnp.full_like(x, fill, shape=x.shape[:axis] + indices.shape + x.shape[axis + 1 :])]
    return [jnp.take(x, indices, axis, fill_value=fill.item())]


def _gather_attributes(x: Any, indices: Any, *, axis: int, fill_zero: bool) -> dict[str, int]:
    low, high = np.full(16 // x.dtype.itemsize, _fill(x.dtype, fill_zero)).view(np.int64)
    return {"axis": axis, "fill_low": int(low), "fill_high": int(high)}


gather_op = Op(
    "gather",
    _gather_signature,
    _gather_reference,
    _gather_attributes,
    has_kernel=_movement.can_copy,
    auto_partitionable=lambda *operands, **params: False,
)


def _scatter_signature(updates: Any, indices: Any, *, axis: int, n: int) -> Signature:
    table, picks, picked = _axes(axis, indices.ndim, updates.ndim - axis - indices.ndim)
    independent = [name for name in table if name != "n"]
    return Signature([picked, picks], [table], [updates.dtype], {"n": n}, independent)


def _scatter_reference(
    updates: jax.Array, indices: jax.Array, *, axis: int, n: int
) -> Sequence[jax.Array]:
    shape = (*updates.shape[:axis], n, *updates.shape[axis + indices.ndim :])
    wide = _movement.for_adding(updates)
    table = jnp.zeros_like(wide, shape=shape)
    if n != 0:
        table = table.at[(slice(None),) * axis + (indices,)].add(wide, mode="drop")
    return [table.astype(updates.dtype)]


def _scatter_workspace(updates: Any, indices: Any, *, axis: int, n: int) -> int:
    parts, part_bytes = _movement.float_parts(updates.dtype)
    outer, row = math.prod(updates.shape[:axis]), math.prod(updates.shape[axis + indices.ndim :])
    return _native.cpu.scatter_add_workspace(outer, n, indices.size, row * parts, part_bytes)


scatter_add_op = Op(
    "scatter_add",
    _scatter_signature,
    _scatter_reference,
    attributes=lambda updates, indices, *, axis, n: {"axis": axis},
    cuda_workspace_bytes=_scatter_workspace,
    has_kernel=_movement.can_add,
    auto_partitionable=lambda *operands, **params: False,
)


def _transpose_gather(
    cotangent: jax.Array, x: Any, indices: jax.Array, *, batch_rank: int, axis: int, fill_zero: bool
) -> jax.Array:
    n = x.shape[batch_rank + axis]
    return scatter_add_op(cotangent, indices, batch_rank=batch_rank, axis=axis, n=n)[0]


def _transpose_scatter(
    cotangent: jax.Array, updates: Any, indices: jax.Array, *, batch_rank: int, axis: int, n: int
) -> jax.Array:
    return gather_op(cotangent, indices, batch_rank=batch_rank, axis=axis, fill_zero=True)[0]


gather_op.define_linear(_transpose_gather, fill_zero=True)
scatter_add_op.define_linear(_transpose_scatter)


def _batch_without_copies(
    op: Op, mapped: Any, operands: Any, dims: Any, *, batch_rank: int, axis: int, **params: Any
) -> tuple[Sequence[jax.Array], int]:
    """Where only one operand is mapped, the new axis joins its own rather than the batch axes."""
    (x, indices), (x_dim, indices_dim) = operands, dims
    if indices_dim is None:
        x = jnp.moveaxis(x, x_dim, batch_rank)
        return op(x, indices, batch_rank=batch_rank, axis=axis + 1, **params), batch_rank
    if x_dim is None and op is gather_op:
        indices = jnp.moveaxis(indices, indices_dim, batch_rank)
        return op(x, indices, batch_rank=batch_rank, axis=axis, **params), batch_rank + axis
    return op.batch_in_front(mapped, operands, dims, batch_rank=batch_rank, axis=axis, **params)


for _op in (gather_op, scatter_add_op):
    _op.define_batching(functools.partial(_batch_without_copies, _op))
