"""Traces and checks the functions that a user gives to `beam_search`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import subjaxprs

from jaxops import _beam_layout, _beam_loop, _beam_state, _checks, _sharding
from jaxops._beam_loop import Options, Program
from jaxops._beam_state import BatchAxes, Leaves
from jaxops._decode_attention import append_op
from jaxops._prefix_tree import PrefixTree
from jaxops._sharding import Shards

type Step = Callable[[jax.Array, Any], tuple[jax.Array, Any]]
type Process = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def trace(
    step: Step,
    process: Process | None,
    prompt: jax.Array,
    leaves: Leaves,
    axes: BatchAxes,
    structure: Any,
    allowed: PrefixTree | None,
    options: Options,
) -> tuple[Program, tuple[Leaves, Leaves]]:
    """Also returns the arrays that the functions close over, to be arguments of the search. As its
    constants, a model's weights would be copied into it and slow its compilation."""
    layouts: tuple[_beam_layout.Layout, ...] = ()
    types: Any = jax.tree.structure((prompt, leaves))
    while True:
        started = _beam_loop.start.trace(prompt, leaves, axes, options.beams, layouts)
        tokens, expanded = types.unflatten(started.jaxpr.out_avals[1:])
        state = structure.unflatten(expanded)
        model, results = jax.make_jaxpr(step, return_shape=True)(tokens, state)
        _check_step(results, tokens, state, options, allowed)
        processor = process and _trace_process(process, model.out_avals[0], tokens, prompt, options)
        chosen_by = [model.out_avals[0], *(processor.out_avals if processor else [])]
        if all(x.sharding.mesh.empty for x in (*model.in_avals, *model.out_avals, *chosen_by)):
            break
        # All shards of the vocabulary choose the same beams.
        choosing = frozenset().union(*(x.manual_axis_type.varying for x in chosen_by))
        choosing = choosing.difference(options.vocab_axes) | tokens.manual_axis_type.varying
        wider = _beam_layout.widened(
            model.in_avals,
            model.out_avals,
            [0, *_beam_state.axes_of_arrays(leaves, axes)],
            prompt.shape[0],
            choosing | _sharding.varying_axes(allowed),
        )
        if layouts == (layouts := wider):
            break

    changing = _beam_state.changing_axes(model.jaxpr, state, axes)
    caches = _beam_state.changing_caches(structure.unflatten(leaves), changing)
    _check_caches(caches, model.jaxpr, options.max_steps)
    program = Program(model.jaxpr, processor and processor.jaxpr, axes, changing, layouts)
    return program, (model.consts, processor.consts if processor else [])


@functools.lru_cache(maxsize=64)
def _appends(jaxpr: Any) -> bool:
    here = any(equation.primitive is append_op.primitive for equation in jaxpr.eqns)
    return here or any(map(_appends, subjaxprs(jaxpr)))


def _check_caches(changing: dict[str, Any], model: Any, steps: int) -> None:
    if not changing and _appends(model):
        raise ValueError(
            "step appends to a KVCache but does not return it. The cache belongs in the state, and "
            "step must return the one that decode_attention gives back."
        )
    for name, cache in changing.items():
        used = 0 if isinstance(cache.length, jax.core.Tracer) else int(jax.device_get(cache.length))
        if 0 < cache.capacity < used + steps:
            raise ValueError(
                f"{name} must have a capacity of at least max_new_tokens = {steps}"
                f"{f' plus the {used} that it holds' if used else ''}, got {cache.capacity}"
            )


def _trace_process(
    process: Process, logits: Any, tokens: Any, prompt: Any, options: Options
) -> Any:
    varying = logits.manual_axis_type.varying | tokens.manual_axis_type.varying
    log_probs = logits.update(
        dtype=np.dtype(np.float32),
        weak_type=False,
        manual_axis_type=jax.sharding.ManualAxisType(varying=varying),
    )
    history = tokens.update(shape=(*tokens.shape, prompt.shape[1] + options.max_steps))
    t = jax.ShapeDtypeStruct((), np.int32)
    traced, result = jax.make_jaxpr(process, return_shape=True)(log_probs, history, t)
    if getattr(result, "shape", None) != logits.shape or result.dtype not in _checks.FLOATS:
        raise ValueError(f"process must return floats of shape {logits.shape}, got {result}")
    return traced


def _check_step(
    results: Any, tokens: Any, state: Any, options: Options, allowed: PrefixTree | None
) -> None:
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
    vocab = Shards.of("vocab_axis_name", options.vocab_axes, logits.shape[1]).size
    for name, token in {
        "eos_id": max(options.eos_ids, default=0),
        "suppress_tokens": max(options.constraints.suppressed, default=0),
        "each token of allowed": allowed.highest_token if allowed else 0,
    }.items():
        if token >= vocab:
            raise ValueError(f"{name} must be below the vocabulary size {vocab}, got {token}")
    _beam_state.check_unchanged(state, new_state)
