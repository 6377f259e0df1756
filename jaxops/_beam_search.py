"""beam_search."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxops import _beam_advance, _beam_state, _checks, _sharding
from jaxops._beam_advance import EarlyStopping, per_item
from jaxops._beam_state import BatchAxes, Leaves
from jaxops._beam_step import beam_search_step

Step = Callable[[jax.Array, Any], tuple[jax.Array, Any]]


class BeamSearchResult(NamedTuple):
    """Hypotheses, best first. A row that none fills has score -inf and length 0."""

    sequences: jax.Array  # [batch, num_return_sequences, max_new_tokens]
    scores: jax.Array  # [batch, num_return_sequences]
    lengths: jax.Array  # [batch, num_return_sequences]


@dataclass(frozen=True)
class _Options:
    beams: int
    max_steps: int
    eos_ids: tuple[int, ...]
    pad_id: int
    length_penalty: float
    early_stopping: EarlyStopping
    returned: int


def beam_search(
    step: Step,
    state: Any,
    prompt: ArrayLike,
    *,
    num_beams: int,
    max_new_tokens: int,
    eos_id: int | Sequence[int] | None = None,
    pad_id: int = 0,
    length_penalty: float = 1.0,
    early_stopping: bool | Literal["never"] = False,
    num_return_sequences: int = 1,
    state_axes: Any = 0,
) -> BeamSearchResult:
    """Runs a whole beam search as one XLA program, with the results of transformers' `generate`.

    Args:
        step: `step(tokens, state) -> (logits, state)`, for `tokens` of shape `[batch * beams]` and
            `logits` of shape `[batch * beams, vocab]`. It must be pure, as for `lax.scan`.
        state: Any pytree, given once for each batch item.
        prompt: `[batch, length]`. Its last column is the first `tokens`; the earlier columns are
            already in `state`.
        num_beams: 1 is greedy search.
        max_new_tokens: The length of the result's sequences.
        eos_id: The end token, or several.
        pad_id: Fills each sequence after its end token.
        length_penalty: A hypothesis scores its log-probability over `length ** length_penalty`.
        early_stopping: When an item with `num_beams` finished hypotheses closes. True: at once.
            False: when its best running beam would not beat them at its present length.
            "never": when that beam could not beat them at any length.
        num_return_sequences: At most `num_beams`.
        state_axes: The batch axis of each leaf, as a prefix tree like `vmap`'s `in_axes`. Scalars,
            and leaves whose axis is None, are shared by all beams.

    Returns:
        Generated tokens only, end token included. No gradient flows through the search.
    """
    if not callable(step):
        raise TypeError(f"step must be callable, got {step!r}")
    beams = _checks.static_int("num_beams", num_beams, 1)
    stopping = _early_stopping(early_stopping)
    options = _Options(
        beams=beams,
        max_steps=_checks.static_int("max_new_tokens", max_new_tokens, 1, _checks.INT32_MAX),
        eos_ids=() if eos_id is None else _checks.static_ints("eos_id", eos_id),
        pad_id=_checks.static_int("pad_id", pad_id, -(2**31), _checks.INT32_MAX),
        length_penalty=_length_penalty(length_penalty),
        early_stopping=EarlyStopping.WHEN_FULL if beams == 1 else stopping,
        returned=_checks.static_int("num_return_sequences", num_return_sequences, 1, beams),
    )
    prompt = _checks.integers("prompt", _checks.array("prompt", prompt))
    if prompt.ndim != 2 or prompt.shape[1] == 0:
        raise ValueError(f"prompt must have shape [batch, length >= 1], got {prompt.shape}")
    leaves, axes, structure = _beam_state.flatten_state(state, state_axes, prompt.shape[0])

    # Arrays that `step` closes over become arguments. As constants of the program, a model's
    # weights would be copied into it and slow its compilation.
    varying = None
    inputs: Any = prompt, leaves
    while varying != (varying := _sharding.varying_axes(inputs)):
        tokens, *expanded = _start.trace(prompt, leaves, axes, beams, varying).jaxpr.out_avals
        model, results = jax.make_jaxpr(step, return_shape=True)(
            tokens, structure.unflatten(expanded)
        )
        inputs = inputs, model.consts
    _check_step(results, tokens, structure.unflatten(expanded), options)
    return _search(model.consts, prompt, leaves, model.jaxpr, axes, options, varying)


def _length_penalty(value: Any) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"length_penalty must be a static number, got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"length_penalty must be finite, got {value}")
    return float(value)


def _early_stopping(value: Any) -> EarlyStopping:
    if isinstance(value, bool | np.bool_):
        return EarlyStopping.WHEN_FULL if value else EarlyStopping.HEURISTIC
    if isinstance(value, str) and value == "never":
        return EarlyStopping.NEVER
    raise ValueError(f"early_stopping must be True, False or 'never', got {value!r}")


def _check_step(results: Any, tokens: Any, state: Any, options: _Options) -> None:
    if not (
        isinstance(results, tuple | list) and len(results) == 2 and hasattr(results[0], "shape")
    ):
        raise TypeError(f"step must return (logits, state), got {jax.tree.structure(results)}")
    logits, new_state = results
    if logits.ndim != 2 or logits.shape[:1] != tokens.shape or logits.shape[1] == 0:
        raise ValueError(
            f"step must return logits of shape [batch * num_beams = {tokens.shape[0]}, vocab], "
            f"got {logits.shape}"
        )
    if logits.dtype not in _checks.FLOATS:
        raise TypeError(f"step must return logits of a float dtype, got {logits.dtype}")
    for token in options.eos_ids:
        if token >= logits.shape[1]:
            raise ValueError(
                f"eos_id must be below the vocabulary size {logits.shape[1]}, got {token}"
            )
    _beam_state.check_unchanged(state, new_state)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _start(
    prompt: jax.Array, leaves: Leaves, axes: BatchAxes, beams: int, varying: frozenset[Any]
) -> tuple[jax.Array, Leaves]:
    """The first arguments of `step`."""
    (tokens,) = _beam_state.expand_to_beams([prompt[:, -1].astype(np.int32)], [0], beams)
    return _sharding.vary_over(varying, (tokens, _beam_state.expand_to_beams(leaves, axes, beams)))


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _search(
    weights: Leaves,
    prompt: jax.Array,
    leaves: Leaves,
    model: Any,
    axes: BatchAxes,
    options: _Options,
    varying: frozenset[Any],
) -> BeamSearchResult:
    weights, leaves = lax.stop_gradient((weights, leaves))
    items, beams = prompt[:, -1], options.beams
    eos_ids = per_item(items, np.array(options.eos_ids, np.int32), len(options.eos_ids))

    def body(carry: Any) -> Any:
        tokens, leaves, scores, record = carry
        logits, *leaves = jax.core.eval_jaxpr(model, weights, tokens, *leaves)
        vocab = logits.shape[1]
        if logits.dtype == np.float64:
            logits = logits.astype(np.float32)
        # Enough that `beams` of them run on, even if every beam offers every end token.
        wanted = min(max(2, 1 + len(options.eos_ids)), vocab) * beams
        candidates = beam_search_step(logits.reshape(*scores.shape, vocab), scores, wanted)
        running, record = _beam_advance.advance(
            candidates, eos_ids, record, options.length_penalty, options.early_stopping
        )
        leaves = _beam_state.follow_parents(leaves, axes, running.parent_idx)
        return running.ids.ravel(), leaves, running.scores, record

    only_first_beam = np.where(np.arange(beams) == 0, 0, -np.inf).astype(np.float32)
    start = (
        *_start(prompt, leaves, axes, beams, varying),
        per_item(items, only_first_beam, beams),
        _beam_advance.empty_record(items, beams, options.max_steps),
    )
    *_, record = lax.while_loop(
        lambda carry: jnp.any(carry[-1].open), body, _sharding.vary_over(varying, start)
    )
    sequences = _beam_advance.finished_sequences(record, options.returned)
    generated = sequences != _beam_advance.NO_TOKEN
    return BeamSearchResult(
        jnp.where(generated, sequences, np.int32(options.pad_id)),
        record.pool[:, : options.returned],
        generated.sum(axis=-1, dtype=np.int32),
    )
