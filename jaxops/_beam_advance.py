"""The bookkeeping of `beam_search`: running beams, finished pool and stop test, as one op."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import _native
from jaxops._beam_decode import decode_op
from jaxops._beam_step import BeamStep
from jaxops._primitive import Op
from jaxops._sharding import per_item
from jaxops._signature import Signature

NO_TOKEN = -1


class EarlyStopping(enum.IntEnum):
    HEURISTIC = 0
    WHEN_FULL = 1
    NEVER = 2


class SearchRecord(NamedTuple):
    """What a search has found, for each batch item.

    The history has a row for each step: the running beams, then the finished pool. A pool entry's
    parent is the beam that it stopped on or, with no token, its own column a step earlier.
    """

    history_ids: jax.Array  # [batch, max_steps, 2 * beams]
    history_parents: jax.Array
    pool: jax.Array  # [batch, beams] scores, best first, -inf where empty
    steps: jax.Array  # [batch]
    open: jax.Array  # [batch]


def empty_record(like: jax.Array, beams: int, max_steps: int) -> SearchRecord:
    """`like` is `[batch]`, and gives its sharding."""
    history = per_item(like, np.int32(0), max_steps, 2 * beams)
    pool = per_item(like, np.float32(-np.inf), beams)
    return SearchRecord(
        history, history, pool, per_item(like, np.int32(0)), per_item(like, np.True_)
    )


def advance(
    candidates: BeamStep,
    eos_ids: jax.Array,
    record: SearchRecord,
    length_penalty: float,
    early_stopping: EarlyStopping,
) -> tuple[BeamStep, SearchRecord]:
    """Returns the beams that run on. A closed item keeps its record, and its beams their places."""
    results = advance_op(
        *candidates,
        eos_ids,
        *record,
        batch_rank=1,
        length_penalty=length_penalty,
        early_stopping=early_stopping,
    )
    return BeamStep(*results[:3]), SearchRecord(*results[3:])


def along_finished(record: SearchRecord, history: jax.Array, count: int) -> jax.Array:
    """Reads an int32 `history` along the paths of the pool's best, as `[batch, count, max_steps]`.

    For the record's own ids, that gives their sequences, padded with NO_TOKEN.
    """
    trees = history[:, :, None], record.history_parents[:, :, None]
    (paths,) = decode_op(*trees, record.steps[:, None], batch_rank=1, end_id=NO_TOKEN)
    beams = record.pool.shape[1]
    return paths[:, :, 0, beams : beams + count].swapaxes(1, 2)


def _signature(*operands: Any, **params: Any) -> Signature:
    history = ("steps", "columns")
    record = [history, history, ("beams",), (), ()]
    return Signature(
        [*[("candidates",)] * 3, ("eos",), *record],
        [*[("beams",)] * 3, *record],
        [x.dtype for x in operands[:3] + operands[4:]],
    )


def _reference(
    ids: jax.Array,
    scores: jax.Array,
    parents: jax.Array,
    eos_ids: jax.Array,
    *fields: jax.Array,
    length_penalty: float,
    early_stopping: EarlyStopping,
) -> Sequence[jax.Array]:
    before = SearchRecord(*fields)
    max_steps, beams = len(before.history_ids), len(before.pool)
    own = jnp.arange(beams, dtype=np.int32)
    t = before.steps + 1
    penalties = jnp.asarray(np.arange(1.0, max_steps + 1) ** length_penalty, np.float32)
    penalty = penalties[before.steps]
    stops = (t == max_steps) | jnp.any(ids[:, None] == eos_ids[None], axis=1)

    idle = BeamStep(jnp.zeros_like(own), jnp.full(beams, -np.inf, np.float32), own)
    slots = jnp.where(stops, beams, jnp.cumsum(~stops) - 1)
    pairs = zip(idle, (ids, scores, parents), strict=True)
    running = BeamStep(*(old.at[slots].set(new, mode="drop") for old, new in pairs))

    joining = jnp.where(stops, scores / penalty, -np.inf)[:beams]
    pool, picks = lax.top_k(jnp.concatenate([before.pool, joining]), beams)
    pool_ids = jnp.concatenate([jnp.full_like(own, NO_TOKEN), ids[:beams]])[picks]
    pool_parents = jnp.concatenate([beams + own, parents[:beams]])[picks]

    may_grow = early_stopping == EarlyStopping.NEVER and length_penalty > 0
    closes = running.scores[0] / (penalties[-1] if may_grow else penalty) <= pool[-1]
    if early_stopping == EarlyStopping.WHEN_FULL:
        closes |= pool[-1] != -np.inf
    after = SearchRecord(
        before.history_ids.at[t - 1].set(jnp.concatenate([running.ids, pool_ids])),
        before.history_parents.at[t - 1].set(jnp.concatenate([running.parent_idx, pool_parents])),
        pool,
        t,
        (t < max_steps) & ~closes,
    )
    pairs = zip((*running, *after), (*idle, *before), strict=True)
    return [jnp.where(before.open, new, old) for new, old in pairs]


advance_op = Op(
    "beam_search_advance",
    _signature,
    _reference,
    attributes=lambda *operands, **options: options,
    cuda_workspace_bytes=lambda *operands, **options: _native.cpu.beam_advance_workspace(
        SearchRecord(*operands[4:]).pool.size
    ),
    aliases={4 + i: 3 + i for i in range(len(SearchRecord._fields))},
)
