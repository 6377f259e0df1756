"""A search's parts, timed without a model: the loop, its constraints and its attention."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from bench import decoders
from bench.case import Case, Function, label, normal

CONTEXTS = 509
PENALTY, NGRAM, SUPPRESSED, EOS = 1.2, 3, (2, 3, 5, 7), 1


def model(table: jax.Array, tokens: jax.Array, context: jax.Array) -> Any:
    context = (31 * context + tokens) % CONTEXTS
    return table[context], context


def ours(table: jax.Array, prompt: jax.Array, beams: int, steps: int, **options: Any) -> jax.Array:
    options |= {"num_beams": beams, "max_new_tokens": steps, "length_penalty": 0}
    step = functools.partial(model, table)
    return jaxops.beam_search(step, prompt[:, -1], prompt, **options).scores


def stock(
    table: jax.Array, prompt: jax.Array, beams: int, steps: int, constrain: Function | None = None
) -> jax.Array:
    """With no end token, so it keeps no pool and has no stop test."""
    (batch, width), vocab = prompt.shape, table.shape[1]

    def advance(carry: Any, length: jax.Array) -> Any:
        tokens, context, scores, history = carry
        logits, context = model(table, tokens, context)
        log_probs = jax.nn.log_softmax(logits)
        if constrain:
            log_probs = jax.vmap(jax.vmap(lambda *row: constrain(*row, length)))(log_probs, history)
        scores, picks = lax.top_k((scores[..., None] + log_probs).reshape(batch, -1), beams)
        parents, tokens = jnp.divmod(picks, vocab)
        history = jnp.take_along_axis(history, parents[..., None], 1).at[..., length].set(tokens)
        return (tokens, jnp.take_along_axis(context, parents, 1), scores, history), None

    history = jnp.pad(prompt, ((0, 0), (0, steps)), constant_values=vocab)[:, None].repeat(beams, 1)
    last, scores = history[..., width - 1], jnp.full((batch, beams), -np.inf).at[:, 0].set(0)
    return lax.scan(advance, (last, last, scores, history), width + jnp.arange(steps))[0][2][:, :1]


def search(
    batch: int, beams: int, vocab: int, steps: int = 16, prompt: int = 1, note: str = ""
) -> Case:
    return Case(
        label("beam_search", (batch, beams, vocab), np.float32, f"{steps} steps", note),
        lambda rng: [
            normal(rng, (CONTEXTS, vocab), np.float32),
            rng.integers(0, vocab, (batch, prompt), np.int32),
        ],
        functools.partial(ours, beams=beams, steps=steps),
        functools.partial(stock, beams=beams, steps=steps),
        floor_bytes=steps * batch * beams * vocab * 4,
        tolerance=1e-4,
    )


def constrained(batch: int, beams: int, vocab: int, steps: int = 16) -> Case:
    """All four built-in constraints, after a prompt of 512 tokens."""

    def constrain(log_probs: jax.Array, history: jax.Array, length: jax.Array) -> jax.Array:
        log_probs = log_probs.at[history].set(log_probs[history] * PENALTY, mode="drop")
        matches = [jnp.roll(history, back) == history[length - back] for back in range(1, NGRAM)]
        banned = jnp.where(functools.reduce(jnp.logical_and, matches), history, vocab)
        return log_probs.at[jnp.append(banned, jnp.array([*SUPPRESSED, EOS]))].set(
            -np.inf, mode="drop"
        )

    rules: dict[str, Any] = {"repetition_penalty": PENALTY, "no_repeat_ngram_size": NGRAM}
    rules |= {"suppress_tokens": SUPPRESSED, "eos_id": EOS, "min_new_tokens": steps}
    case = search(batch, beams, vocab, steps, 512, "constraints")
    return dataclasses.replace(
        case,
        ours=functools.partial(case.ours, **rules),
        stock=functools.partial(case.stock, constrain=constrain),
    )


def restricted(batch: int, beams: int, vocab: int, members: int, depth: int = 4) -> Case:
    """A prefix tree. Stock JAX walks it from the root, and scatters a mask."""

    @functools.cache
    def tree() -> jaxops.PrefixTree:
        return jaxops.prefix_tree(np.random.default_rng(1).integers(0, vocab, (members, depth)))

    def constrain(
        arrays: Any, log_probs: jax.Array, history: jax.Array, length: jax.Array
    ) -> jax.Array:
        first_child, labels = arrays

        def children(node: jax.Array) -> jax.Array:
            child = first_child[node] + jnp.arange(tree().most_children)
            return jnp.where(child < first_child[node + 1], labels[child], vocab)

        node = jnp.int32(1)
        for column in range(1, depth):
            below = first_child[node] + (children(node) < history[column]).sum()
            node = jnp.where(column < length, below, node)
        allowed = jnp.zeros(vocab, bool).at[children(node)].set(True, mode="drop")
        return jnp.where(allowed, log_probs, -np.inf)

    case = search(batch, beams, vocab, depth, note=f"tree of {members}")
    return dataclasses.replace(
        case,
        make_args=lambda rng: [
            *case.make_args(rng),
            *jax.device_get([tree().first_child, tree().tokens]),
        ],
        ours=lambda table, prompt, first_child, tokens: case.ours(
            table,
            prompt,
            allowed=dataclasses.replace(tree(), first_child=first_child, tokens=tokens),
        ),
        stock=lambda table, prompt, *arrays: case.stock(
            table, prompt, constrain=functools.partial(constrain, arrays)
        ),
        # No way of masking can be faster than leaving the mask out.
        expert={"unmasked": lambda table, prompt, *arrays: case.stock(table, prompt)},
    )


def attention(
    batch: int, beams: int, heads: int, kv_heads: int, length: int, size: int, dtype: Any
) -> Case:
    """Over keys that an item's beams share, which stock JAX too reads only once."""
    shapes = (batch * beams, heads, size), *[(batch, kv_heads, length, size)] * 2

    def make_args(rng: np.random.Generator) -> list[np.ndarray]:
        # A cache's mask is filled once for all steps, so that is not timed.
        mask = np.ones((batch, length), bool)
        return [*(normal(rng, shape, dtype) / np.array(4, dtype) for shape in shapes), mask]

    def cached(query: jax.Array, keys: jax.Array, values: jax.Array, mask: jax.Array) -> jax.Array:
        cache = jaxops.kv_cache(keys.swapaxes(1, 2), values.swapaxes(1, 2), mask=mask)
        return jaxops.decode_attention(query, cache)[0]

    return Case(
        label("decode_attention", shapes[0], dtype, f"over {batch}x{kv_heads}x{length}"),
        make_args,
        ours=cached,
        stock=lambda query, keys, values, mask: decoders.attention(query, (keys, values, True)),
        floor_bytes=2 * math.prod(shapes[1]) * np.dtype(dtype).itemsize,
        tolerance=5e-3 if dtype == np.float32 else 4e-2,
    )


def cases(gpu: bool, seed: int) -> list[Case]:
    batch = 8 if gpu else 1
    return [
        search(1, 4, 50257),
        search(4 * batch, 4, 50257),
        constrained(4 * batch, 4, 50257),
        search(batch, 64, 32128),
        search(1, 1024, 8192),
        restricted(batch, 256, 8192, 10**6),
    ]
