"""beam_search_step."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxops import _checks, _native
from jaxops._gather import gather
from jaxops._primitive import Op
from jaxops._sharding import Shards
from jaxops._signature import Signature


class BeamStep(NamedTuple):
    """The best candidates of one step, best first. Each field is `[..., k]`."""

    ids: jax.Array
    scores: jax.Array
    parent_idx: jax.Array


def beam_search_step(
    logits: ArrayLike,
    scores: ArrayLike,
    k: int | None = None,
    *,
    finished: ArrayLike | None = None,
    end_id: int | None = None,
    normalize: bool = True,
    axis_name: Hashable | None = None,
) -> BeamStep:
    """Chooses the best `k` continuations of each batch item's beams, in one read of the logits.

    A candidate scores `scores[beam] + log_softmax(logits[beam])[token]`, in float32 (float64 for
    float64 logits). Among equal scores the lower parent comes first, then the higher logit, then
    the lower token.

    Args:
        logits: `[..., beams, vocab]`.
        scores: `[..., beams]`. A beam at -inf gives only -inf, whatever its logits.
        k: How many candidates to return; `beams` by default.
        finished: `[..., beams]` booleans. Such a beam offers only `end_id`, at its own score.
        end_id: Needed with `finished`.
        normalize: If False, the logits are taken as log-probabilities.
        axis_name: Inside `shard_map`, the mesh axes that divide the vocabulary.
    """
    if finished is not None and end_id is None:
        raise ValueError("end_id must be given with finished, got None")
    return _step(
        _checks.array("logits", logits),
        _checks.array("scores", scores),
        finished if finished is None else _checks.array("finished", finished),
        k if k is None else _checks.static_int("k", k, 0, _checks.INT32_MAX),
        end_id if end_id is None else _checks.static_int("end_id", end_id, 0),
        _checks.static_bool("normalize", normalize),
        axis_name,
    )


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _step(
    logits: jax.Array,
    scores: jax.Array,
    finished: jax.Array | None,
    k: int | None,
    end_id: int | None,
    normalize: bool,
    axis_name: Any,
) -> BeamStep:
    logits = _checks.floats("logits", logits)
    if logits.ndim < 2:
        raise ValueError(f"logits must have shape [..., beams, vocab], got {logits.shape}")
    *_, beams, vocab = logits.shape
    shards = None if axis_name is None else Shards.of("axis_name", axis_name, vocab)
    vocab = shards.size if shards else vocab
    _checks.indexable("the vocabulary of logits", vocab)
    k = beams if k is None else k
    if k > beams * vocab:
        raise ValueError(f"k must be at most beams * vocab = {beams * vocab}, got {k}")
    if end_id is not None and end_id >= vocab:
        raise ValueError(f"end_id must be below the vocabulary size {vocab}, got {end_id}")

    def per_beam(name: str, value: jax.Array) -> jax.Array:
        return _checks.shaped(name, value, logits.shape[:-1], "that of logits without vocab")

    scores = per_beam("scores", _checks.floats("scores", scores))
    operands = [logits, scores.astype(_checks.real_dtype(logits.dtype))]
    if finished is not None:
        operands.append(per_beam("finished", _checks.booleans("finished", finished)))
    params: dict[str, Any] = {"k": k, "end_id": end_id or 0, "normalize": normalize}
    return BeamStep(*step_op(*operands, batch_rank=logits.ndim - 2, shards=shards, **params))


def _signature(logits: Any, *per_beam: Any, k: int, **params: Any) -> Signature:
    operands = [("beams", "vocab"), *[("beams",)] * len(per_beam)]
    return Signature(operands, [("k",)] * 3, [np.int32, per_beam[0].dtype, np.int32], {"k": k})


def _reference(
    logits: jax.Array,
    scores: jax.Array,
    finished: jax.Array | None = None,
    *,
    k: int,
    end_id: int,
    normalize: bool,
) -> Sequence[jax.Array]:
    if k == 0:
        none = jnp.zeros_like(scores, shape=0)
        return none.astype(np.int32), none, none.astype(np.int32)
    vocab = logits.shape[1]
    logits = _ending(logits.astype(scores.dtype), finished, jnp.arange(vocab) == end_id)
    log_probs = log_probabilities(logits) if normalize else logits

    # Both selections are stable, which gives the order among equal scores.
    _, tokens = lax.top_k(_canonical(logits), min(k, vocab))
    log_probs, scores = jnp.take_along_axis(log_probs, tokens, axis=1), scores[:, None]
    totals = jnp.where(scores == jnp.inf, jnp.nan, scores) + log_probs
    totals = jnp.where(scores == -jnp.inf, -jnp.inf, totals)
    best, picks = lax.top_k(_canonical(totals).ravel(), k)
    return tokens.ravel()[picks], best, picks // tokens.shape[1]


def _ending(logits: jax.Array, finished: jax.Array | None, is_end: jax.Array) -> jax.Array:
    if finished is None:
        return logits
    return jnp.where(finished[:, None], jnp.where(is_end, 0, -jnp.inf).astype(logits.dtype), logits)


def log_probabilities(logits: jax.Array, shards: Shards | None = None) -> jax.Array:
    """A log-softmax in plain JAX, which keeps a row of -inf as it is."""
    return jnp.subtract(*_shifted_and_log_total(logits, shards))


def _shifted_and_log_total(logits: jax.Array, shards: Shards | None) -> tuple[jax.Array, jax.Array]:
    logits = logits.astype(_checks.real_dtype(logits.dtype))
    if shards:
        logits = shards.fill_padding(logits, -jnp.inf)
    top = lax.stop_gradient(logits).max(axis=-1, keepdims=True)
    top = lax.pmax(top, shards.names) if shards else top
    shifted = logits - jnp.where(top == -jnp.inf, 0, top)
    total = jnp.exp(shifted).sum(axis=-1, keepdims=True)
    total = lax.psum(total, shards.names) if shards else total
    return shifted, jnp.log(jnp.where(total == 0, 1, total))


def select_across(
    shards: Shards, log_probs: jax.Array, scores: jax.Array, k: int
) -> Sequence[jax.Array]:
    """Each shard of the vocabulary offers its best `k`, and only those are exchanged."""
    *batch, beams, local = log_probs.shape
    log_probs = shards.fill_padding(log_probs, -jnp.inf)
    offered = min(k + beams * shards.padding(local), beams * local)
    ids, totals, parents = step_op(
        log_probs, scores, batch_rank=len(batch), k=offered, end_id=0, normalize=False
    )
    own = jnp.take_along_axis(log_probs.reshape(*batch, beams * local), parents * local + ids, -1)
    ids += shards.first_position(local)
    worst_first = ids < shards.size, totals, -parents, own, -ids
    keys = lax.sort([shards.concatenate(key) for key in worst_first], num_keys=len(worst_first))
    _, totals, parents, _, ids = (key[..., ::-1][..., :k] for key in keys)
    return -ids, totals, -parents


def _across_shards(
    shards: Shards,
    logits: jax.Array,
    scores: jax.Array,
    finished: jax.Array | None = None,
    *,
    k: int,
    end_id: int,
    normalize: bool,
) -> Sequence[jax.Array]:
    logits = _ending(logits, finished, shards.positions(logits.shape[1]) == end_id)
    return select_across(
        shards, log_probabilities(logits, shards) if normalize else logits, scores, k
    )


def _canonical(x: jax.Array) -> jax.Array:
    """Makes zeros equal and every NaN highest, for lax.top_k's total order."""
    return jnp.where(jnp.isnan(x), jnp.nan, jnp.where(x == 0, 0, x))


def _rescore(
    results: Sequence[jax.Array],
    logits: jax.Array,
    scores: jax.Array,
    finished: jax.Array | None = None,
    *,
    normalize: bool,
    **params: Any,
) -> Sequence[jax.Array]:
    ids, new_scores, parents = results
    if ids.size == 0:
        return results
    # Logits that no finite score depends on must not leak NaN into the derivative.
    ignored = scores == -jnp.inf
    if finished is not None:
        ignored |= finished
    logits = jnp.where(ignored[:, None], 0, logits).astype(scores.dtype)
    if normalize:
        logits, log_total = _shifted_and_log_total(logits, None)
        scores = scores - log_total[:, 0]
    picked = logits.at[parents, ids].get(mode="promise_in_bounds", unique_indices=True)
    return ids, jnp.where(new_scores == -jnp.inf, 0, gather(scores, parents) + picked), parents


step_op = Op(
    "beam_search_step",
    _signature,
    _reference,
    attributes=lambda *operands, k, **options: options,
    cuda_workspace_bytes=lambda logits, *per_beam, k, **options: _native.cpu.beam_step_workspace(
        *logits.shape, k, logits.dtype.itemsize
    ),
    follows_partitioner=True,
    split=("vocab", _across_shards),
)
step_op.differentiate_as(_rescore)
