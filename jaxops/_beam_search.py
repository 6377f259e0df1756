"""beam_search: its arguments are checked here."""

from collections.abc import Hashable, Sequence, Sized
from typing import Any, Literal

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxops import _beam_loop, _beam_state, _beam_trace, _checks
from jaxops._beam_advance import EarlyStopping
from jaxops._beam_constraints import Constraints
from jaxops._beam_loop import Options
from jaxops._beam_trace import Process, Step
from jaxops._prefix_tree import PrefixTree
from jaxops._sharding import Shards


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
    min_new_tokens: int = 0,
    no_repeat_ngram_size: int = 0,
    repetition_penalty: float = 1.0,
    suppress_tokens: Sequence[int] = (),
    process: Process | None = None,
    allowed: PrefixTree | None = None,
    return_log_probs: bool = False,
    vocab_axis_name: Hashable | None = None,
) -> Any:
    """Runs a whole beam search as one XLA program, with the results of transformers' `generate`.

    Args:
        step: `step(tokens, state) -> (logits, state)`, for `tokens` of shape `[batch * beams]` and
            `logits` of shape `[batch * beams, vocab]`. It must be pure, as for `lax.scan`.
        state: Any pytree, given once for each batch item. It may hold a `KVCache` anywhere.
        prompt: `[batch, length]`. Its last column is the first `tokens`; the earlier columns are
            already in `state`, and only the constraints read them. Negative entries are padding.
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
        min_new_tokens: No end token comes among this many first tokens.
        no_repeat_ngram_size: No n-gram of this size occurs twice in the prompt and hypothesis.
        repetition_penalty: Multiplies the log-probability of each token that is already in them.
        suppress_tokens: Never generated.
        process: `process(log_probs, tokens_so_far, t)` returns new `log_probs`, which are
            `[batch * beams, vocab]`, after the other constraints. `tokens_so_far` is
            `[batch * beams, length + max_new_tokens]`, with -1 for those to come. `t` starts at 1.
        allowed: From `prefix_tree`. Only its sequences are generated.
        return_log_probs: Whether the result has each token's log-probability as a fourth field.
        vocab_axis_name: Inside `shard_map`, the mesh axes that divide the logits' vocabulary.

    Returns:
        A `BeamSearchResult` of generated tokens only, end token included. No gradient flows
        through the search.
    """
    if not callable(step):
        raise TypeError(f"step must be callable, got {step!r}")
    if not (process is None or callable(process)):
        raise TypeError(f"process must be callable or None, got {process!r}")
    beams = _checks.static_int("num_beams", num_beams, 1)
    stopping = _early_stopping(early_stopping)
    options = Options(
        beams=beams,
        max_steps=_checks.static_int("max_new_tokens", max_new_tokens, 1, _checks.INT32_MAX),
        eos_ids=() if eos_id is None else _checks.static_ints("eos_id", eos_id),
        pad_id=_checks.static_int("pad_id", pad_id, -(2**31), _checks.INT32_MAX),
        length_penalty=_checks.static_real("length_penalty", length_penalty),
        early_stopping=EarlyStopping.WHEN_FULL if beams == 1 else stopping,
        returned=_checks.static_int("num_return_sequences", num_return_sequences, 1, beams),
        returns_log_probs=_checks.static_bool("return_log_probs", return_log_probs),
        constraints=Constraints.checked(
            repetition_penalty, no_repeat_ngram_size, min_new_tokens, suppress_tokens
        ),
        vocab_axes=()
        if vocab_axis_name is None
        else Shards.of("vocab_axis_name", vocab_axis_name, 1).names,
    )
    prompt = _checked_prompt(prompt)
    _checks.indexable(
        "the prompt's length plus max_new_tokens", prompt.shape[1] + options.max_steps
    )
    _check_allowed(allowed, options)
    leaves, axes, structure = _beam_state.flatten_state(state, state_axes, prompt.shape[0])

    program, consts = _beam_trace.trace(
        step, process, prompt, leaves, axes, structure, allowed, options
    )
    return _beam_loop.search(consts, prompt, leaves, allowed, program, options)


def _checked_prompt(given: Any) -> jax.Array:
    is_nested = isinstance(given, list | tuple) and all(isinstance(x, Sized) for x in given)
    if is_nested and len(lengths := set(map(len, given))) > 1:
        raise ValueError(
            f"prompt must have rows of one length, padded on the left with -1, got {lengths}"
        )
    prompt = _checks.integers("prompt", _checks.array("prompt", given))
    if prompt.ndim != 2 or prompt.shape[1] == 0:
        raise ValueError(f"prompt must have shape [batch, length >= 1], got {prompt.shape}")
    # Reading a prompt that is on a device would make the caller wait for it.
    if all(isinstance(x, int | np.integer | np.ndarray) for x in jax.tree.leaves(given)):
        real = np.asarray(given) >= 0
        if (rows := np.flatnonzero(real.any(axis=1) & ~real[:, -1])).size:
            raise ValueError(
                f"prompt must be padded on the left, but row {rows[0]} ends in padding"
            )
    return prompt


def _early_stopping(value: Any) -> EarlyStopping:
    if isinstance(value, bool | np.bool_):
        return EarlyStopping.WHEN_FULL if value else EarlyStopping.HEURISTIC
    if isinstance(value, str) and value == "never":
        return EarlyStopping.NEVER
    raise ValueError(f"early_stopping must be True, False or 'never', got {value!r}")


def _check_allowed(tree: Any, options: Options) -> None:
    if tree is None:
        return
    if not isinstance(tree, PrefixTree):
        raise TypeError(f"allowed must be a PrefixTree from prefix_tree, got {type(tree).__name__}")
    if set(options.eos_ids) != {tree.eos_id} - {None}:
        raise ValueError(
            f"eos_id must be {tree.eos_id}, as given to prefix_tree, got {options.eos_ids or None}"
        )
    if options.max_steps < tree.depth or (tree.eos_id is None and options.max_steps > tree.depth):
        raise ValueError(
            f"max_new_tokens must be {'' if tree.eos_id is None else 'at least '}{tree.depth}, the "
            f"length of the longest sequence in allowed, got {options.max_steps}"
        )
