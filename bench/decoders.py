"""One transformer with random weights, searched in five ways."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from bench.selection import TOP_K_FORMS, flat_step, staged_step

EOS = 0
type Attend = Callable[..., tuple[jax.Array, Any]]


class Model(NamedTuple):
    name: str
    layers: int
    heads: int
    kv_heads: int
    size: int
    hidden: int
    vocab: int
    gated: bool = False
    frames: int = 0  # of an encoder's output


class Workload(NamedTuple):
    model: Model
    batch: int
    beams: int
    prompt: int
    steps: int = 128


class Inputs(NamedTuple):
    embedding: jax.Array
    layers: list[dict[str, jax.Array]]
    # Keys and values of each layer, as `[batch, kv_heads, length, size]`.
    prompt: Any
    source: Any

    def stacked(self) -> Inputs:
        """As a prefill would leave them for `kv_cache`: all layers' keys, then all their values."""
        prompt, source = (
            [jnp.stack(layers) for layers in zip(*pairs, strict=True)]
            for pairs in (self.prompt, self.source)
        )
        return self._replace(prompt=prompt, source=source)


def input_shapes(work: Workload, dtype: Any) -> Inputs:
    model, width = work.model, work.model.heads * work.model.size

    def array(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype)

    def cache(length: int) -> list[Any]:
        return [(array(work.batch, model.kv_heads, length, model.size),) * 2] * model.layers

    layer = {
        "qkv": array(width, width + 2 * model.kv_heads * model.size),
        "out": array(width, width),
        "up": array(width, model.hidden * (1 + model.gated)),
        "down": array(model.hidden, width),
    }
    if model.frames:
        layer |= {"cross_query": array(width, width), "cross_out": array(width, width)}
    source = cache(model.frames) if model.frames else []
    return Inputs(array(model.vocab, width), [layer] * model.layers, cache(work.prompt), source)


def forward(
    model: Model, inputs: Inputs, attend: Attend, cross: Attend, tokens: jax.Array, cache: Any
) -> tuple[jax.Array, Any]:
    def normed(x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x.astype(np.float32)).astype(x.dtype)

    def heads(x: jax.Array) -> jax.Array:
        return x.reshape(len(x), -1, model.size)

    x = inputs.embedding[tokens]
    for layer, weights in enumerate(inputs.layers):
        cuts = [model.heads, model.heads + model.kv_heads]
        query, key, value = jnp.split(heads(normed(x) @ weights["qkv"]), cuts, axis=1)
        attended, cache = attend(query, cache, key, value, layer=layer)
        x += attended.reshape(x.shape) @ weights["out"]
        if model.frames:
            attended, _ = cross(heads(normed(x) @ weights["cross_query"]), layer=layer)
            x += attended.reshape(x.shape) @ weights["cross_out"]
        up = normed(x) @ weights["up"]
        gate, rest = up[:, : model.hidden], up[:, model.hidden :]
        x += (jax.nn.silu(gate) * rest if model.gated else jax.nn.gelu(gate)) @ weights["down"]
    return normed(x) @ inputs.embedding.T, cache


def attention(query: jax.Array, *parts: tuple[Any, ...]) -> jax.Array:
    """Each part is keys, values and a mask. The keys' first axis is the beams, or their items."""
    owners, kv_heads, _, size = parts[0][0].shape
    grouped = query.reshape(owners, -1, kv_heads, query.shape[1] // kv_heads, size)
    scores = [
        jnp.where(mask, jnp.einsum("obhgs,ohts->ohbgt", grouped, keys).astype(np.float32), -1e9)
        for keys, _, mask in parts
    ]
    weights = jax.nn.softmax(jnp.concatenate(scores, axis=-1) / size**0.5).astype(query.dtype)
    pieces = jnp.split(weights, np.cumsum([x.shape[-1] for x in scores[:-1]], dtype=int), axis=-1)
    sums = (
        jnp.einsum("ohbgt,ohts->obhgs", w, part[1]) for w, part in zip(pieces, parts, strict=True)
    )
    return functools.reduce(jnp.add, sums).reshape(query.shape)


def shared_source(inputs: Inputs) -> Attend:
    return lambda query, layer: (attention(query, (*inputs.source[layer], True)), None)


def written(pair: Any, key: jax.Array, value: jax.Array, position: jax.Array) -> Any:
    return tuple(
        lax.dynamic_update_slice_in_dim(old, new, position, 2)
        for old, new in zip(pair, (key, value), strict=True)
    )


def own_cache(work: Workload, inputs: Inputs) -> Any:
    widths = (0, 0), (0, 0), (0, work.steps), (0, 0)
    return work.prompt - 1, jax.tree.map(lambda x: jnp.pad(x, widths), inputs.prompt)


def attend_to_own(
    query: jax.Array, cache: Any, key: jax.Array, value: jax.Array, layer: int
) -> Any:
    position, pairs = cache[0] + (layer == 0), list(cache[1])
    keys, values = pairs[layer] = written(
        pairs[layer], key[:, :, None], value[:, :, None], position
    )
    return attention(query, (keys, values, jnp.arange(keys.shape[2]) <= position)), (
        position,
        pairs,
    )


def with_jaxops(work: Workload, step: Any, state: Any, eos_id: int | None) -> jax.Array:
    first = jnp.arange(1, work.batch + 1)[:, None]
    options: dict[str, Any] = {
        "num_beams": work.beams,
        "max_new_tokens": work.steps,
        "length_penalty": 0,
    }
    return jaxops.beam_search(step, state, first, eos_id=eos_id, **options).scores[:, 0]


def cached(work: Workload, inputs: Inputs, eos_id: int | None = EOS) -> jax.Array:
    """Takes stacked inputs."""

    def kv_cache(pair: Any, capacity: int) -> jaxops.KVCache:
        return jaxops.kv_cache(pair[0].swapaxes(2, 3), pair[1].swapaxes(2, 3), capacity=capacity)

    source = kv_cache(inputs.source, 0) if inputs.source else None
    cross: Any = functools.partial(jaxops.decode_attention, cache=source)  # type: ignore[arg-type]
    step = functools.partial(forward, work.model, inputs, jaxops.decode_attention, cross)
    return with_jaxops(work, step, kv_cache(inputs.prompt, work.steps), eos_id)


def reordered(work: Workload, inputs: Inputs) -> jax.Array:
    step = functools.partial(forward, work.model, inputs, attend_to_own, shared_source(inputs))
    return with_jaxops(work, step, own_cache(work, inputs), EOS)


def plain_search(work: Workload, step: Any, state: Any, choose: Any, follow: Any) -> jax.Array:
    """The loop that people write. It has a stop test, but keeps no finished hypotheses."""

    def advance(carry: Any) -> Any:
        t, tokens, scores, sequences, state = carry
        logits, state = step(tokens.ravel(), state)
        tokens, scores, parents = choose(logits.reshape(*scores.shape, -1), scores)
        sequences = jnp.take_along_axis(sequences, parents[..., None], 1).at[..., t].set(tokens)
        return t + 1, tokens, scores, sequences, follow(state, parents)

    shape = work.batch, work.beams
    first = jnp.broadcast_to(jnp.arange(1, work.batch + 1)[:, None], shape)
    scores = jnp.full(shape, -1e9).at[:, 0].set(0)
    start = 0, first, scores, jnp.zeros((*shape, work.steps), int), state
    *_, scores, sequences, _ = lax.while_loop(
        lambda c: (c[0] < work.steps) & (c[2].max() > -1e8), advance, start
    )
    return jnp.where(sequences[:, 0].min(axis=1) >= 0, scores[:, 0], np.nan)


def best_running(select: Any, logits: jax.Array, scores: jax.Array) -> Any:
    tokens, totals, parents = select(logits, scores)
    scores, picks = lax.top_k(jnp.where(tokens == EOS, -1e9, totals), scores.shape[1])
    return jnp.take_along_axis(tokens, picks, 1), scores, jnp.take_along_axis(parents, picks, 1)


def gather(work: Workload, inputs: Inputs) -> jax.Array:
    """The usual search, which gives each beam a whole cache and gathers it at every step."""

    def follow(cache: Any, parents: jax.Array) -> Any:
        rows = (parents + work.beams * jnp.arange(work.batch)[:, None]).ravel()
        return cache[0], jax.tree.map(lambda x: x[rows], cache[1])

    position, pairs = own_cache(work, inputs)
    cache = position, jax.tree.map(lambda x: x.repeat(work.beams, axis=0), pairs)
    step = functools.partial(forward, work.model, inputs, attend_to_own, shared_source(inputs))
    choose = functools.partial(best_running, functools.partial(flat_step, lax.top_k))
    return plain_search(work, step, cache, choose, follow)


def masked(work: Workload, inputs: Inputs) -> jax.Array:
    """Expert JAX: an item's beams share all its keys, and each masks those of other lineages."""
    batch, beams, model = work.batch, work.beams, work.model

    def attend(query: jax.Array, cache: Any, key: jax.Array, value: jax.Array, layer: int) -> Any:
        first, lineage, pairs = cache[0], cache[1], list(cache[2])
        if layer == 0:
            first += beams
            lineage |= jnp.arange(lineage.shape[2]) == first + jnp.arange(beams)[:, None]
        key, value = (x.reshape(batch, beams, *x.shape[1:]).swapaxes(1, 2) for x in (key, value))
        pairs[layer] = written(pairs[layer], key, value, first)
        parts = (*inputs.prompt[layer], True), (*pairs[layer], lineage[:, None, :, None])
        return attention(query, *parts), (first, lineage, pairs)

    def follow(cache: Any, parents: jax.Array) -> Any:
        return cache[0], jnp.take_along_axis(cache[1], parents[..., None], 1), cache[2]

    empty = jnp.zeros(
        (batch, model.kv_heads, work.steps * beams, model.size), inputs.embedding.dtype
    )
    cache = (
        -beams,
        jnp.zeros((batch, beams, work.steps * beams), bool),
        [(empty, empty)] * model.layers,
    )
    step = functools.partial(forward, model, inputs, attend, shared_source(inputs))
    # The stable form is the faster one for many rows and a small k.
    top_k = TOP_K_FORMS["stable" if beams <= 4 and batch > 8 else "unstable"]
    choose = functools.partial(best_running, functools.partial(staged_step, top_k))
    return plain_search(work, step, cache, choose, follow)


def bare(work: Workload, inputs: Inputs) -> jax.Array:
    """The matrix products and an argmax, with no attention and no search."""

    def attend(query: jax.Array, cache: Any, key: jax.Array, value: jax.Array, layer: int) -> Any:
        return query + (key + value).repeat(query.shape[1] // key.shape[1], axis=1), cache

    def choose(logits: jax.Array, scores: jax.Array) -> Any:
        return logits.argmax(axis=-1), scores, lax.broadcasted_iota(int, scores.shape, 1)

    step = functools.partial(
        forward, work.model, inputs, attend, lambda query, layer: (query, None)
    )
    return plain_search(work, step, (), choose, lambda state, parents: state)


FORMS: dict[str, Callable[[Workload, Inputs], jax.Array]] = {
    "jaxops": cached,
    "own cache": reordered,
    "Gather": gather,
    "Masked": masked,
    "Bare": bare,
}
