"""A search's step under its built-in constraints."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import _beam_step, _native, _prefix_tree
from jaxops._primitive import Op
from jaxops._sharding import Shards
from jaxops._signature import Signature

_PENALIZED, _BANNED = np.uint8(1), np.uint8(2)


class Rules(NamedTuple):
    """The static part of the constraints. Their operands, after logits and scores, are:

    - each beam's tokens so far, and how many columns of those are filled;
    - banned tokens, of which only the first `always_banned` stay so from `min_length` columns on;
    - with a prefix tree, each beam's node, and the tree's two arrays.
    """

    penalty: float
    ngram: int
    always_banned: int
    min_length: int
    most_children: int


def constrain(
    log_probs: jax.Array, *operands: jax.Array, rules: Rules, shards: Shards | None = None
) -> jax.Array:
    """Applies the constraints to `[batch, beams, vocab]` in plain JAX."""
    vocab = log_probs.shape[-1]
    first = shards.first_position(vocab) if shards else np.int32(0)
    (marks,) = _marks_op(*operands, jnp.asarray(first), vocab=vocab, rules=rules)
    log_probs *= jnp.where(marks == _PENALIZED, np.float32(rules.penalty), np.float32(1))
    # A sum keeps NaN.
    return log_probs + jnp.where(marks == _BANNED, np.float32(-np.inf), np.float32(0))


def _beam_marks(
    history: jax.Array,
    length: jax.Array,
    banned: jax.Array,
    *tree: jax.Array,
    first: Any,
    vocab: int,
    rules: Rules,
) -> jax.Array:
    """One beam's marks on the `vocab` tokens from `first` on."""

    def places(tokens: jax.Array, wanted: jax.Array) -> jax.Array:
        return jnp.where(wanted & (tokens >= first), tokens - first, vocab)

    marks = jnp.full(vocab, _BANNED if tree else 0, np.uint8)
    if tree:
        node, first_child, tokens = tree
        begin, end = _prefix_tree.children(node, first_child)
        child = begin + jnp.arange(rules.most_children, dtype=np.int32)
        marks = marks.at[places(tokens[child], child < end)].set(0, mode="drop")

    column = jnp.arange(history.size, dtype=np.int32)
    marks = marks.at[places(history, column < length)].max(_PENALIZED, mode="drop")
    if rules.ngram and (jax.export.is_symbolic_dim(history.size) or rules.ngram <= history.size):
        repeats = (column >= rules.ngram - 1) & (column < length)
        for back in range(1, rules.ngram):
            earlier = jnp.roll(history, back)
            repeats &= (earlier == history[length - back]) & (earlier >= 0)
        marks = marks.at[places(history, repeats)].set(_BANNED, mode="drop")
    in_force = (jnp.arange(len(banned)) < rules.always_banned) | (length < rules.min_length)
    return marks.at[places(banned, in_force)].set(_BANNED, mode="drop")


_CONSTRAINT_AXES: list[tuple[str, ...]] = [
    ("item", "beams", "width"),
    (),
    ("banned",),
    ("item", "beams"),
    ("bounds",),
    ("nodes",),
]


def _marks_signature(*operands: Any, vocab: int, rules: Rules) -> Signature:
    axes = [*_CONSTRAINT_AXES[: len(operands) - 1], ()]
    return Signature(axes, [("item", "beams", "vocab")], [np.uint8], {"vocab": vocab}, ["item"])


def _marks(*operands: jax.Array, **params: Any) -> Sequence[jax.Array]:
    of_beam = functools.partial(_beam_marks, first=operands[-1], **params)
    axes = [0 if "beams" in axes else None for axes in _CONSTRAINT_AXES[: len(operands) - 1]]
    return [jax.vmap(jax.vmap(of_beam, axes), axes)(*operands[:-1])]


_marks_op = Op("constraint_marks", _marks_signature, _marks, attributes=None)


def _signature(*operands: Any, k: int, rules: Rules) -> Signature:
    axes = [("item", "beams", "vocab"), ("item", "beams"), *_CONSTRAINT_AXES][: len(operands)]
    return Signature(
        axes, [("item", "k")] * 3, [np.int32, np.float32, np.int32], {"k": k}, ["item"]
    )


def _reference(
    logits: jax.Array, scores: jax.Array, *operands: jax.Array, k: int, rules: Rules
) -> Sequence[jax.Array]:
    log_probs = constrain(_beam_step.log_probabilities(logits), *operands, rules=rules)
    return _beam_step.step_op(log_probs, scores, batch_rank=1, k=k, end_id=0, normalize=False)


def _across_shards(
    shards: Shards, logits: jax.Array, scores: jax.Array, *operands: jax.Array, k: int, rules: Rules
) -> Sequence[jax.Array]:
    log_probs = _beam_step.log_probabilities(logits, shards)
    log_probs = constrain(log_probs, *operands, rules=rules, shards=shards)
    return _beam_step.select_across(shards, log_probs, scores, k)


def _attributes(*operands: Any, k: int, rules: Rules) -> dict[str, Any]:
    return {
        name: getattr(rules, name) for name in ("penalty", "ngram", "always_banned", "min_length")
    }


def _workspace(logits: Any, *others: Any, k: int, rules: Rules) -> int:
    items, beams, vocab = logits.shape
    return items * _native.cpu.constrained_step_workspace(beams, vocab, k, logits.dtype.itemsize)


constrained_op = Op(
    "constrained_step",
    _signature,
    _reference,
    _attributes,
    cuda_workspace_bytes=_workspace,
    auto_partitionable=lambda *operands, **params: False,
    follows_partitioner=True,
    split=("vocab", _across_shards),
)
