"""sequence_expand, the segment sum that is its transpose, and expanded_offsets."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxops import _checks, _movement, _native, _sequence_counts
from jaxops._primitive import Op
from jaxops._signature import Signature, axis_names


def sequence_expand(
    x: ArrayLike,
    repeats: ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    total_rows: int | None = None,
) -> jax.Array:
    """Writes each sequence of `x`'s rows `repeats[i]` times, as a block: a, b, a, b.

    Concrete counts are checked. Traced ones cannot be: negative repeats count as 0, offsets are
    clamped to `x`, the sequences end where the offsets first decrease, and rows past `total_rows`
    are dropped.

    Args:
        repeats: `[sequences]`.
        offsets: `[sequences + 1]`. Sequence i is `x[offsets[i]:offsets[i + 1]]`, or without
            offsets, row i.
        total_rows: The result's length, needed if the counts are traced. Rows past the true total
            are zero.
    """
    x = _checks.array("x", x)
    if not getattr(x, "shape", ()):
        raise ValueError("x must have an axis of rows, got a scalar")
    _checks.indexable("the number of rows of x", x.shape[0])
    counts = _sequence_counts.checked(repeats, offsets, x.shape[0])
    total = _sequence_counts.static_total("total_rows", total_rows, counts.total_rows)
    return _sequence_expand(x, counts.arrays, total)


def expanded_offsets(
    repeats: ArrayLike, offsets: ArrayLike, *, total_sequences: int | None = None
) -> jax.Array:
    """The int32 offsets of the sequences in `sequence_expand`'s result, `[total_sequences + 1]`.

    `total_sequences` is needed if `repeats` is traced. Sequences past the true total are empty.
    """
    if offsets is None:
        raise TypeError("offsets must be an array, got NoneType")
    counts = _sequence_counts.checked(repeats, offsets, None)
    total = _sequence_counts.static_total(
        "total_sequences", total_sequences, counts.total_sequences
    )
    _checks.indexable("the total of the expanded lengths", counts.total_rows)
    return _expanded_offsets(*counts.arrays, total)


@functools.partial(jax.jit, static_argnums=2)
def _sequence_expand(x: jax.Array, counts: Sequence[jax.Array], total: int) -> jax.Array:
    counts = [_checks.saturate(array, np.int32) for array in counts]
    return _movement.on_key_data(lambda data: expand_op(data, *counts, rows=total)[0], x)


@functools.partial(jax.jit, static_argnums=2)
def _expanded_offsets(repeats: jax.Array, offsets: jax.Array, total: int) -> jax.Array:
    lengths = _lengths(jnp.maximum(_checks.saturate(offsets, np.int32), 0))
    return running_total_op(_sequence_expand(lengths, [repeats], total))[0]


def _lengths(offsets: jax.Array) -> jax.Array:
    lengths = jnp.diff(offsets)
    first_decrease = jnp.where(lengths < 0, jnp.arange(len(lengths)), len(lengths)).min(
        initial=len(lengths)
    )
    return jnp.where(jnp.arange(len(lengths)) < first_decrease, lengths, 0)


def _running_total(sizes: jax.Array, limit: int) -> jax.Array:
    """Offsets from sizes, stopping at `limit`."""
    sizes = jnp.pad(jnp.clip(sizes, 0, limit), (1, 0))
    return lax.associative_scan(lambda a, b: a + jnp.minimum(b, limit - a), sizes)


def _source_rows(
    rows: int, total: int, repeats: jax.Array, offsets: jax.Array | None = None
) -> jax.Array:
    """For each row of the result, the row of x that it copies, or `rows` for padding."""
    offsets = jnp.arange(rows + 1) if offsets is None else jnp.clip(offsets, 0, rows)
    lengths = _lengths(offsets)
    most = total // jnp.maximum(lengths, 1)
    starts = _running_total(
        jnp.where((repeats > most) & (lengths > 0), total, jnp.maximum(repeats, 0) * lengths), total
    )
    position = jnp.arange(total)
    sequence = jnp.searchsorted(starts, position, side="right") - 1
    into = (position - starts[sequence]) % jnp.append(lengths, 1)[sequence]
    return jnp.where(sequence < len(lengths), offsets[sequence] + into, rows)


def _signature(given: Any, *counts: Any, rows: int) -> Signature:
    row = axis_names("row", given.ndim - 1)
    operands = [("rows", *row), ("sequences",), ("offsets",)][: 1 + len(counts)]
    return Signature(operands, [("new_rows", *row)], [given.dtype], {"new_rows": rows}, row)


def _expand_reference(x: jax.Array, *counts: jax.Array, rows: int) -> Sequence[jax.Array]:
    padded = jnp.concatenate([x, jnp.zeros_like(x, shape=(1, *x.shape[1:]))])
    return [padded[_source_rows(len(x), rows, *counts)]]


def _sum_reference(expanded: jax.Array, *counts: jax.Array, rows: int) -> Sequence[jax.Array]:
    sources = _source_rows(rows, len(expanded), *counts)
    sums = jax.ops.segment_sum(_movement.for_adding(expanded), sources, rows + 1)
    return [sums[:rows].astype(expanded.dtype)]


def _scan_workspace(counts: Any) -> int:
    return _native.cpu.sequence_workspace(counts.size, 0, 0)


def _sum_workspace(expanded: Any, repeats: Any, *offsets: Any, rows: int) -> int:
    parts, part_bytes = _movement.float_parts(expanded.dtype)
    row_bytes = math.prod(expanded.shape[1:]) * parts * max(part_bytes, 4)
    return _native.cpu.sequence_workspace(repeats.size, expanded.shape[0], row_bytes)


def _declare(name: str, reference: Any, has_kernel: Any, workspace: Any) -> Op:
    return Op(
        name,
        _signature,
        reference,
        attributes=lambda *operands, rows: {},
        cuda_workspace_bytes=workspace,
        has_kernel=has_kernel,
        # The counts are shared along a row's own axes.
        auto_partitionable=lambda given, repeats, *offsets, rows: given.ndim == repeats.ndim,
    )


expand_op = _declare(
    "sequence_expand",
    _expand_reference,
    _movement.can_copy,
    lambda x, repeats, *offsets, rows: _scan_workspace(repeats),
)
sum_op = _declare("sum_repeats", _sum_reference, _movement.can_add, _sum_workspace)


def _transpose(
    op: Op, cotangent: jax.Array, given: Any, *counts: Any, batch_rank: int, rows: int
) -> jax.Array:
    return op(cotangent, *counts, batch_rank=batch_rank, rows=given.shape[batch_rank])[0]


expand_op.define_linear(functools.partial(_transpose, sum_op))
sum_op.define_linear(functools.partial(_transpose, expand_op))

running_total_op = Op(
    "running_total",
    lambda sizes: Signature([("sizes",)], [("offsets",)], [np.int32], {"offsets": sizes.size + 1}),
    lambda sizes: [_running_total(sizes, _checks.INT32_MAX)],
    attributes=lambda sizes: {},
    cuda_workspace_bytes=_scan_workspace,
)
