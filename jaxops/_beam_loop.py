"""The loop of `beam_search`, as one XLA program."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import _beam_advance, _beam_layout, _beam_state, _sharding
from jaxops._beam_advance import EarlyStopping, SearchRecord
from jaxops._beam_constraints import Chooser, Constraints, Trail
from jaxops._beam_layout import Layout
from jaxops._beam_state import BatchAxes, Leaves
from jaxops._prefix_tree import PrefixTree
from jaxops._sharding import Shards, per_item


class BeamSearchResult(NamedTuple):
    """Hypotheses, best first. A row that none fills has score -inf and length 0."""

    sequences: jax.Array  # [batch, num_return_sequences, max_new_tokens]
    scores: jax.Array  # [batch, num_return_sequences]
    lengths: jax.Array  # [batch, num_return_sequences]


class BeamSearchResultWithLogProbs(NamedTuple):
    """A `BeamSearchResult`, and each token's log-probability under the constraints."""

    sequences: jax.Array
    scores: jax.Array
    lengths: jax.Array
    log_probs: jax.Array  # as `sequences`, with 0 for padding


class Options(NamedTuple):
    beams: int
    max_steps: int
    eos_ids: tuple[int, ...]
    pad_id: int
    length_penalty: float
    early_stopping: EarlyStopping
    returned: int
    returns_log_probs: bool
    constraints: Constraints
    vocab_axes: tuple[Any, ...]


class Program(NamedTuple):
    """What tracing the user's functions found."""

    step: Any
    process: Any
    axes: BatchAxes
    changing_axes: BatchAxes
    layouts: tuple[Layout, ...]  # of the prompt and each array of the state, or none off a mesh


class _Beams(NamedTuple):
    tokens: jax.Array  # [batch * beams]
    scores: jax.Array  # [batch, beams]
    trail: Trail
    record: SearchRecord
    sums: jax.Array | None  # the running beams' scores, in the layout of the record's history


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def start(
    prompt: jax.Array, leaves: Leaves, axes: BatchAxes, beams: int, layouts: Sequence[Layout]
) -> tuple[jax.Array, jax.Array, Leaves]:
    """The prompt as it is laid out, and the first arguments of `step`."""
    if layouts:
        prompt, leaves = _beam_layout.impose(layouts, (prompt, leaves))
    last = prompt[:, -1].astype(np.int32)
    tokens, *leaves = _beam_state.expand_to_beams([last, *leaves], [0, *axes], beams)
    return prompt, tokens, _laid_out(leaves, layouts)


def _laid_out(leaves: Leaves, layouts: Sequence[Layout]) -> Leaves:
    return _beam_layout.impose(layouts[1:], leaves) if layouts else leaves


@functools.partial(jax.jit, static_argnums=(4, 5))
def search(
    consts: tuple[Leaves, Leaves],
    prompt: jax.Array,
    leaves: Leaves,
    tree: PrefixTree | None,
    program: Program,
    options: Options,
) -> BeamSearchResult | BeamSearchResultWithLogProbs:
    (weights, process_consts), leaves = lax.stop_gradient((consts, leaves))
    width, eos_count = options.beams, len(options.eos_ids)
    structure: Any = jax.tree.structure(leaves)
    prompt, tokens, leaves = start(prompt, leaves, program.axes, width, program.layouts)
    as_prompt = functools.partial(_sharding.vary_over, _sharding.varying_axes(prompt))

    def process(*args: jax.Array) -> jax.Array:
        given = [Layout.of(x.aval) for x in program.process.invars]
        return jax.core.eval_jaxpr(
            program.process, process_consts, *map(Layout.impose, given, args, strict=True)
        )[0]

    chooser = Chooser(
        options.constraints,
        tree,
        program.process and process,
        prompt,
        options.eos_ids,
        options.max_steps,
    )
    # An empty operand would cost the kernel under automatic sharding.
    ends = np.array(options.eos_ids or [_beam_advance.NO_TOKEN], np.int32)
    # The barrier keeps XLA from broadcasting them again at every step.
    eos_ids = lax.optimization_barrier(per_item(prompt, ends, len(ends)))

    first = jnp.asarray(prompt.shape[1], np.int32)

    def advance(column: jax.Array, carry: tuple[_Beams, Leaves]) -> tuple[_Beams, Leaves]:
        (tokens, scores, trail, record, sums), leaves = carry
        column = jnp.asarray(column, np.int32)  # With jit disabled, it is a Python number.
        logits, *flat = jax.core.eval_jaxpr(program.step, weights, tokens, *jax.tree.leaves(leaves))
        logits = logits.astype(np.float32) if logits.dtype == np.float64 else logits
        logits = as_prompt(logits).reshape(*scores.shape, logits.shape[1])
        shards = Shards.of("vocab_axis_name", options.vocab_axes, logits.shape[2])
        # Enough that a full set of beams runs on, even if every beam offers every end token.
        wanted = min(max(2, 1 + eos_count), shards.size) * width
        candidates = chooser.candidates(
            logits, scores, trail, column, wanted, shards if shards.names else None
        )
        running, record = _beam_advance.advance(
            candidates, eos_ids, record, options.length_penalty, options.early_stopping
        )
        if sums is not None:
            sums = lax.dynamic_update_slice(
                sums, running.scores[:, None], (np.int32(0), column - first, np.int32(0))
            )
        beams = _Beams(
            running.ids.ravel(),
            running.scores,
            chooser.follow(trail, running, column),
            record,
            sums,
        )
        leaves = _beam_state.follow_parents(
            structure.unflatten(flat), program.changing_axes, running.parent_idx
        )
        return as_prompt(beams), _laid_out(leaves, program.layouts)

    only_first = np.where(np.arange(width) == 0, 0, -np.inf).astype(np.float32)
    record = _beam_advance.empty_record(prompt, width, options.max_steps)
    sums = record.history_ids.astype(np.float32) if options.returns_log_probs else None
    beams = _Beams(tokens, per_item(prompt, only_first, width), chooser.start(width), record, sums)
    beams, _ = _repeat(advance, first, (as_prompt(beams), leaves), options)
    return _result(beams, options)


@jax.custom_batching.custom_vmap
def _any_of_all_calls(flags: jax.Array) -> jax.Array:
    """Under `vmap`, a stop test for each call would cost a copy of the state at each step."""
    return jnp.any(flags)


_any_of_all_calls.def_vmap(lambda size, mapped, flags: (_any_of_all_calls(flags), False))


def _repeat(advance: Any, first: jax.Array, carry: Any, options: Options) -> Sequence[Any]:
    """Steps are counted by the column that they add to the prompt, as the constraints need them."""
    end = first + np.int32(options.max_steps)
    # The host reads a stop test's answer between steps, which stalls a GPU.
    if not options.eos_ids or options.constraints.min_new_tokens >= options.max_steps:
        return lax.fori_loop(first, end, advance, carry)

    def is_open(column: jax.Array, carry: Any) -> jax.Array:
        # For one item, `any` alone would be the flag's own buffer, and XLA would copy it twice.
        return _any_of_all_calls(carry[0].record.open) & (column < end)

    def body(loop: Any) -> Any:
        _, column, carry = loop
        carry = advance(column, carry)
        return is_open(column + 1, carry), column + 1, carry

    return lax.while_loop(lambda loop: loop[0], body, (is_open(first, carry), first, carry))[2]


def _result(beams: _Beams, options: Options) -> BeamSearchResult | BeamSearchResultWithLogProbs:
    record, count = beams.record, options.returned
    sequences = _beam_advance.along_finished(record, record.history_ids, count)
    generated = sequences != _beam_advance.NO_TOKEN
    scores, lengths = record.pool[:, :count], generated.sum(axis=-1, dtype=np.int32)
    result = BeamSearchResult(
        jnp.where(generated, sequences, np.int32(options.pad_id)), scores, lengths
    )
    if beams.sums is None:
        return result

    # A hypothesis was a running beam until its last token, which only its score holds.
    bits = _beam_advance.along_finished(record, beams.sums.view(np.int32), count)
    penalties = jnp.maximum(lengths, 1).astype(np.float32) ** np.float32(options.length_penalty)
    totals = scores * penalties
    is_last = jnp.arange(1, options.max_steps + 1, dtype=np.int32)[None, None] == lengths[..., None]
    sums = jnp.where(is_last, totals[..., None], jnp.where(generated, bits, 0).view(np.float32))
    earlier = jnp.pad(sums[..., :-1], ((0, 0), (0, 0), (1, 0)))
    return BeamSearchResultWithLogProbs(*result, jnp.where(generated, sums - earlier, 0))
