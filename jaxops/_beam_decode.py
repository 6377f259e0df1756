"""beam_search_decode."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxops import _checks
from jaxops._primitive import Op
from jaxops._signature import Signature


def beam_search_decode(
    ids: ArrayLike,
    parent_idx: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    end_id: int | None = None,
) -> jax.Array:
    """Reads whole sequences from a search's history, by following parents back from the last step.

    A path that meets a parent out of range holds -1 at every earlier step.

    Args:
        ids: `[time, batch, beams]`. The result has the same shape and dtype.
        parent_idx: `[time, batch, beams]`.
        lengths: `[batch]`, clamped to `[0, time]`. The walk starts there, and later steps hold
            `end_id`, which must then be given.
        end_id: Every step after a sequence's first `end_id` holds it too.
    """
    if lengths is not None and end_id is None:
        raise ValueError("end_id must be given with lengths, to fill the later steps, got None")
    return _decode(
        _checks.array("ids", ids),
        _checks.array("parent_idx", parent_idx),
        lengths if lengths is None else _checks.array("lengths", lengths),
        end_id if end_id is None else _checks.static_int("end_id", end_id),
    )


@functools.partial(jax.jit, static_argnums=3)
def _decode(
    ids: jax.Array, parents: jax.Array, lengths: jax.Array | None, end_id: int | None
) -> jax.Array:
    ids = _checks.integers("ids", ids)
    if ids.ndim != 3:
        raise ValueError(f"ids must have shape [time, batch, beams], got {ids.shape}")
    _checks.indexable("the time axis of ids", ids.shape[0])
    _checks.indexable("the beams axis of ids", ids.shape[2])
    parents = _checks.integers("parent_idx", parents)
    counts = [_checks.shaped("parent_idx", parents, ids.shape, "that of ids")]
    if lengths is not None:
        lengths = _checks.integers("lengths", lengths)
        counts.append(_checks.shaped("lengths", lengths, ids.shape[1:2], "the batch of ids"))

    # Tokens are only moved and compared, so a conversion that wraps loses nothing.
    carrier = np.int64 if ids.dtype.itemsize == 8 else np.int32
    if end_id is not None:
        limits = np.iinfo(ids.dtype)
        _checks.static_int(f"end_id, for {ids.dtype} ids,", end_id, limits.min, limits.max)
        end_id = int(np.array(end_id, ids.dtype).astype(carrier))
    counts = [_checks.saturate(x, np.int32) for x in counts]
    return decode_op(ids.astype(carrier), *counts, end_id=end_id)[0].astype(ids.dtype)


def _signature(ids: Any, parents: Any, *lengths: Any, end_id: int | None) -> Signature:
    tree = ("time", "item", "beams")
    operands = [tree, tree, *[("item",)] * len(lengths)]
    return Signature(operands, [tree], [ids.dtype], independent=["item"])


def _reference(
    ids: jax.Array, parents: jax.Array, lengths: jax.Array | None = None, *, end_id: int | None
) -> Sequence[jax.Array]:
    time, _, beams = ids.shape
    if ids.size == 0:
        return [ids]
    unused = jnp.arange(time)[:, None, None] >= (
        time if lengths is None else lengths[None, :, None]
    )

    def step_back(beam: jax.Array, step: Any) -> tuple[jax.Array, Any]:
        step_ids, step_parents, skipped = step
        lost = (beam < 0) | (beam >= beams)
        token, parent = (jnp.take_along_axis(x, beam, axis=1) for x in (step_ids, step_parents))
        parent = jnp.where(skipped, beam, jnp.where(lost, -1, parent))
        return parent, (jnp.where(lost, -1, token), lost)

    last = jnp.zeros_like(parents[0]) + jnp.arange(beams, dtype=np.int32)[None]
    _, (paths, lost) = lax.scan(step_back, last, (ids, parents, unused), reverse=True)
    if end_id is None:
        return [paths]
    ended = jnp.cumsum((paths == end_id) & ~lost, axis=0) > 0
    return [jnp.where(ended | unused, end_id, paths)]


decode_op = Op(
    "beam_search_decode",
    _signature,
    _reference,
    attributes=lambda *operands, end_id: {"has_end": end_id is not None, "end_id": end_id or 0},
)
