"""beam_search_step."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxops import _checks, _native
from jaxops._gather import gather
from jaxops._primitive import Op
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
    )


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _step(
    logits: jax.Array,
    scores: jax.Array,
    finished: jax.Array | None,
    k: int | None,
    end_id: int | None,
    normalize: bool,
) -> BeamStep:
    logits = _checks.floats("logits", logits)
    if logits.ndim < 2:
        raise ValueError(f"logits must have shape [..., beams, vocab], got {logits.shape}")
    *_, beams, vocab = logits.shape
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
    return BeamStep(
        *step_op(
            *operands, batch_rank=logits.ndim - 2, k=k, end_id=end_id or 0, normalize=normalize
        )
    )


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
    logits = logits.astype(scores.dtype)
    if finished is not None:
        only_end = jnp.where(jnp.arange(vocab) == end_id, 0, -jnp.inf).astype(logits.dtype)
        logits = jnp.where(finished[:, None], only_end, logits)
    log_probs = logits
    if normalize:
        hopeless = jnp.all(logits == -jnp.inf, axis=1, keepdims=True)
        log_probs = jnp.where(hopeless, -jnp.inf, jax.nn.log_softmax(logits))

    # Both selections are stable, which gives the order among equal scores.
    _, tokens = lax.top_k(_canonical(logits), min(k, vocab))
    log_probs, scores = jnp.take_along_axis(log_probs, tokens, axis=1), scores[:, None]
    totals = jnp.where(scores == jnp.inf, jnp.nan, scores) + log_probs
    totals = jnp.where(scores == -jnp.inf, -jnp.inf, totals)
    best, picks = lax.top_k(_canonical(totals).ravel(), k)
    return tokens.ravel()[picks], best, picks // tokens.shape[1]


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
    ignored = (scores == -jnp.inf) | jnp.all(logits == -jnp.inf, axis=1)
    if finished is not None:
        ignored |= finished
    logits = jnp.where(ignored[:, None], 0, logits).astype(scores.dtype)
    if normalize:
        scores = scores - jax.nn.logsumexp(logits, axis=1)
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
)
step_op.differentiate_as(_rescore)
