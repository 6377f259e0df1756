"""Whole searches over a model that costs almost nothing, so that only the search is timed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from bench.case import Case, label, normal

STEPS, CONTEXTS = 16, 509


def search(batch: int, beams: int, vocab: int) -> Case:
    def model(table: jax.Array, tokens: jax.Array, context: jax.Array) -> Any:
        context = (31 * context + tokens) % CONTEXTS
        return table[context], context

    def ours(table: jax.Array, prompt: jax.Array) -> jax.Array:
        options: dict[str, Any] = {"num_beams": beams, "max_new_tokens": STEPS, "length_penalty": 0}
        return jaxops.beam_search(lambda *args: model(table, *args), prompt[:, 0], prompt, **options).scores

    def stock(table: jax.Array, prompt: jax.Array) -> jax.Array:
        """With no end token, so it keeps no pool and has no stop test."""

        def advance(carry: Any, _: None) -> Any:
            tokens, context, scores = carry
            logits, context = model(table, tokens, context)
            totals = scores[..., None] + jax.nn.log_softmax(logits)
            scores, picks = lax.top_k(totals.reshape(batch, -1), beams)
            return (picks % vocab, jnp.take_along_axis(context, picks // vocab, 1), scores), picks

        tokens = jnp.repeat(prompt, beams, axis=1)
        start = tokens, tokens, jnp.full((batch, beams), -np.inf).at[:, 0].set(0)
        return lax.scan(advance, start, length=STEPS)[0][2][:, :1]

    return Case(
        label("beam_search", (batch, beams, vocab), np.float32, f"{STEPS} steps"),
        lambda rng: [normal(rng, (CONTEXTS, vocab), np.float32), rng.integers(0, vocab, (batch, 1), np.int32)],
        ours,
        stock,
        floor_bytes=STEPS * batch * beams * vocab * 4,
        tolerance=1e-4,
    )


def cases(gpu: bool, seed: int) -> list[Case]:
    batch = 8 if gpu else 1
    return [search(1, 4, 50257), search(4 * batch, 4, 50257), search(batch, 64, 32128), search(1, 1024, 8192)]
