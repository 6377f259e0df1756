"""What a search keeps for its constraints, and how a step's candidates are chosen under them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import _checks, _prefix_tree
from jaxops._beam_advance import NO_TOKEN
from jaxops._beam_state import expand_to_beams
from jaxops._beam_step import BeamStep, log_probabilities, step_op
from jaxops._constrained_step import Rules, constrain, constrained_op
from jaxops._prefix_tree import PrefixTree
from jaxops._reorder import reorder
from jaxops._sharding import Shards, per_item


class Constraints(NamedTuple):
    penalty: float
    ngram: int
    min_new_tokens: int
    suppressed: tuple[int, ...]

    @staticmethod
    def checked(penalty: Any, ngram: Any, min_new_tokens: Any, suppressed: Any) -> Constraints:
        if _checks.static_real("repetition_penalty", penalty) <= 0:
            raise ValueError(f"repetition_penalty must be above 0, got {penalty}")
        return Constraints(
            float(penalty),
            _checks.static_int("no_repeat_ngram_size", ngram, 0, _checks.INT32_MAX),
            _checks.static_int("min_new_tokens", min_new_tokens, 0),
            _checks.static_ints("suppress_tokens", () if suppressed is None else suppressed),
        )


class Trail(NamedTuple):
    """What the constraints remember of each beam."""

    tokens: jax.Array  # [batch * beams, prompt + max_steps], or empty if nothing reads them
    nodes: jax.Array | None  # [batch * beams]


class Chooser:
    def __init__(
        self,
        constraints: Constraints,
        tree: PrefixTree | None,
        process: Callable[..., jax.Array] | None,
        prompt: jax.Array,
        eos_ids: tuple[int, ...],
        max_steps: int,
    ) -> None:
        penalty, ngram, minimum, suppressed = constraints
        self.tree, self.process, self.prompt, self.max_steps = tree, process, prompt, max_steps
        self.banned = np.array(suppressed + (eos_ids if minimum else ()), np.int32)
        if minimum and jax.export.is_symbolic_dim(prompt.shape[1]):
            raise ValueError(f"min_new_tokens needs a prompt of static length, got {prompt.shape}")
        min_length = prompt.shape[1] + min(minimum, max_steps) if minimum else 0
        self.rules = Rules(
            penalty, ngram, len(suppressed), min_length, tree.most_children if tree else 0
        )
        self.reads_tokens = bool(penalty != 1 or ngram or process)

    def start(self, beams: int) -> Trail:
        tokens = per_item(self.prompt, np.int32(0), 0)
        if self.reads_tokens:
            widths = (0, 0), (0, self.max_steps)
            tokens = jnp.pad(
                _checks.saturate(self.prompt, np.int32), widths, constant_values=NO_TOKEN
            )
        (tokens,) = expand_to_beams([tokens], [0], beams)
        if not self.tree:
            return Trail(tokens, None)
        nodes = np.where(np.arange(beams) == 0, _prefix_tree.ROOT, _prefix_tree.DEAD)
        return Trail(tokens, per_item(self.prompt, nodes.astype(np.int32), beams).ravel())

    def candidates(
        self,
        logits: jax.Array,
        scores: jax.Array,
        trail: Trail,
        column: jax.Array,
        k: int,
        shards: Shards | None,
    ) -> BeamStep:
        """The best `k` tokens for `column`, from logits of shape `[batch, beams, vocab]`."""
        tokens = trail.tokens.reshape(*scores.shape, trail.tokens.shape[1])
        operands: list[Any] = [tokens, column, self.banned]
        if self.tree and trail.nodes is not None:
            operands += [trail.nodes.reshape(scores.shape), self.tree.first_child, self.tree.tokens]
        if self.process:
            log_probs = constrain(
                log_probabilities(logits, shards), *operands, rules=self.rules, shards=shards
            )
            log_probs = log_probs.reshape(scores.size, logits.shape[2])
            t = column - jnp.asarray(self.prompt.shape[1] - 1, np.int32)
            logits = (
                self.process(log_probs, trail.tokens, t).astype(np.float32).reshape(logits.shape)
            )
        elif self.reads_tokens or self.banned.size or self.tree:
            return BeamStep(
                *constrained_op(logits, scores, *operands, shards=shards, k=k, rules=self.rules)
            )
        params: dict[str, Any] = {"k": k, "end_id": 0, "normalize": not self.process}
        return BeamStep(*step_op(logits, scores, batch_rank=1, shards=shards, **params))

    def follow(self, trail: Trail, running: BeamStep, column: jax.Array) -> Trail:
        tokens, nodes = trail
        if self.reads_tokens:
            tokens = reorder(tokens, running.parent_idx)
            tokens = lax.dynamic_update_index_in_dim(tokens, running.ids.ravel(), column, 1)
        if self.tree and nodes is not None:
            nodes = reorder(nodes, running.parent_idx)
            nodes = _prefix_tree.descend(self.tree, nodes, running.ids.ravel())
        return Trail(tokens, nodes)
