"""One small call of each op. test_every_op.py and test_sharding.py put each through everything."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import jaxops

BATCH = 8


@dataclass
class Sample:
    function: Callable
    make_args: Callable
    # The batch axis of each argument, and of all results.
    in_axes: tuple = (0,)
    out_axis: int = 0
    # How many of the first arguments it is differentiable in.
    differentiable: int = 1
    # The kinds of mesh on which it keeps a native kernel.
    native_on: tuple = ("auto", "explicit", "mixed")
    # Collectives that the sharded program may hold.
    collectives: frozenset = frozenset()

    def args(self, seed=0):
        return [jnp.asarray(x) for x in self.make_args(np.random.default_rng(seed))]


def distinct(rng, *shape):
    """Far enough apart that a finite difference changes no selection."""
    return rng.permutation(np.prod(shape)).reshape(shape) * 0.0371 - 2


def search(table, prompt, **constraints):
    def step(tokens, state):
        logits = jnp.where(jnp.arange(7) == tokens[:, None], -1.0, jnp.sin(state))
        return logits, state * 1.3 + tokens[:, None].astype(state.dtype)

    options = {"num_beams": 3, "max_new_tokens": 5, "eos_id": 1, "num_return_sequences": 2}
    return jaxops.beam_search(step, table, prompt, **options, **constraints)


def attend(query, prompt, mask, bias):
    cache = jaxops.kv_cache(prompt, jnp.cos(prompt), capacity=2, mask=mask)
    fresh = jnp.sin(prompt[:, 0])
    first, cache = jaxops.decode_attention(query, cache, fresh, -fresh, bias=bias)
    return jaxops.decode_attention(first, cache, scale=0.5)[0]


def search_with_cache(prompt_keys, prompt):
    def step(tokens, cache):
        x = jnp.sin(tokens[:, None, None] * jnp.arange(16.0).reshape(2, 8))
        attended, cache = jaxops.decode_attention(x, cache, x, jnp.cos(x))
        return 3 * attended.sum(axis=1), cache

    cache = jaxops.kv_cache(prompt_keys, -prompt_keys, capacity=5)
    return jaxops.beam_search(step, cache, prompt, num_beams=3, max_new_tokens=5, eos_id=1)


RULES = {
    "repetition_penalty": 1.3,
    "no_repeat_ngram_size": 2,
    "min_new_tokens": 1,
    "suppress_tokens": [4],
}
TREE = jaxops.prefix_tree([[2, 3], [2, 5, 6], [0, 0, 2, 6], [3], [6, 5], [5, 0, 2]], eos_id=1)


def search_sample(function, state_shape=(7,)):
    return Sample(
        function,
        lambda r: [r.normal(size=(BATCH, *state_shape)), r.integers(7, size=(BATCH, 2))],
        in_axes=(0, 0),
        differentiable=0,
        collectives=frozenset({"all-reduce"}),
    )


SAMPLES = {
    "top_k": Sample(lambda x: jaxops.top_k(x, 3), lambda r: [distinct(r, BATCH, 60)]),
    "top_k, inner axis": Sample(
        lambda x: jaxops.top_k(x, 2, axis=0, largest=False),
        lambda r: [distinct(r, 5, BATCH)],
        in_axes=(1,),
        out_axis=1,
    ),
    "beam_search_step": Sample(
        lambda x, s, f: jaxops.beam_search_step(x, s, 4, finished=f, end_id=1),
        lambda r: [distinct(r, BATCH, 3, 7), r.normal(size=(BATCH, 3)), r.random((BATCH, 3)) < 0.3],
        in_axes=(0, 0, 0),
        differentiable=2,
    ),
    "beam_search_decode": Sample(
        lambda i, p, n: jaxops.beam_search_decode(i, p, lengths=n, end_id=2),
        lambda r: [
            r.integers(9, size=(6, BATCH, 3)),
            r.integers(3, size=(6, BATCH, 3)),
            r.integers(7, size=BATCH),
        ],
        in_axes=(1, 1, 0),
        out_axis=1,
        differentiable=0,
    ),
    "gather, shared table": Sample(
        jaxops.gather,
        lambda r: [distinct(r, 16, 3), r.integers(-16, 16, (BATCH, 5))],
        in_axes=(None, 0),
        native_on=("explicit",),
    ),
    "gather, shared indices": Sample(
        lambda x, i: jaxops.gather(x, i, 1),
        lambda r: [distinct(r, BATCH, 5, 3), r.integers(5, size=BATCH)],
        in_axes=(0, None),
        native_on=("explicit",),
    ),
    "softmax": Sample(
        lambda x, t, n: jaxops.softmax(x, length=n, temperature=t),
        lambda r: [
            r.normal(size=(BATCH, 2, 40)),
            r.uniform(0.5, 2),
            r.integers(41, size=(BATCH, 1)),
        ],
        in_axes=(0, None, 0),
        differentiable=2,
    ),
    "log_softmax, inner batch": Sample(
        lambda x: jaxops.log_softmax(x, 0),
        lambda r: [r.normal(size=(6, BATCH))],
        in_axes=(1,),
        out_axis=1,
    ),
    "softmin, shared mask": Sample(
        lambda x, where: jaxops.softmin(x, where=where),
        lambda r: [r.normal(size=(BATCH, 6)), r.random(6) < 0.7],
        in_axes=(0, None),
        native_on=("explicit",),
    ),
    "gelu": Sample(jaxops.gelu, lambda r: [2 * r.normal(size=BATCH)]),
    "gelu, bias": Sample(
        lambda x, bias: jaxops.gelu(x, True, bias=bias),
        lambda r: [r.normal(size=(BATCH, 6)), r.normal(size=6)],
        in_axes=(0, None),
        differentiable=2,
        native_on=("explicit",),
    ),
    "expand": Sample(
        lambda x: jaxops.expand(x, (2, 1, 3)), lambda r: [r.normal(size=(BATCH, 2, 4, 1))]
    ),
    "expand, inner batch": Sample(
        lambda x: jaxops.expand(x, (3, 1)),
        lambda r: [r.normal(size=(2, BATCH))],
        in_axes=(1,),
        out_axis=1,
    ),
    "sequence_expand": Sample(
        jax.vmap(lambda x, repeats: jaxops.sequence_expand(x, repeats, total_rows=9)),
        lambda r: [r.normal(size=(BATCH, 4)), r.integers(4, size=(BATCH, 4))],
        in_axes=(0, 0),
    ),
    "sequence_expand, sharded rows": Sample(
        lambda x, repeats, offsets: jaxops.sequence_expand(x, repeats, offsets, total_rows=20),
        lambda r: [
            r.normal(size=(6, BATCH)),
            r.integers(4, size=3),
            np.sort(r.integers(7, size=4)),
        ],
        in_axes=(1, None, None),
        out_axis=1,
        native_on=("explicit",),
    ),
    "expanded_offsets": Sample(
        jax.vmap(
            lambda repeats, offsets: jaxops.expanded_offsets(repeats, offsets, total_sequences=7)
        ),
        lambda r: [r.integers(4, size=(BATCH, 3)), np.sort(r.integers(7, size=(BATCH, 4)))],
        in_axes=(0, 0),
        differentiable=0,
    ),
    "decode_attention": Sample(
        attend,
        lambda r: [
            r.normal(size=(BATCH, 4, 8)),
            r.normal(size=(BATCH, 6, 2, 8)),
            r.random((BATCH, 6)) < 0.7,
            r.normal(size=(4, 8)),
        ],
        in_axes=(0, 0, 0, None),
        native_on=("auto", "explicit"),
        differentiable=0,
    ),
    "beam_search": search_sample(search),
    "beam_search, cache": search_sample(search_with_cache, (4, 2, 8)),
    "beam_search, constraints": search_sample(
        lambda *args: search(*args, allowed=TREE, return_log_probs=True, **RULES)
    ),
    "beam_search, process": search_sample(
        lambda *args: search(
            *args, allowed=TREE, process=lambda x, tokens, t: x * t + tokens[:, 1:2] / 9, **RULES
        )
    ),
}


def assert_close(got, want):
    def compare(a, b):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)

    jax.tree.map(compare, got, want)


def float_results(sample, args):
    """The op as a function from its differentiable arguments to its float results."""

    def function(*floats):
        results = jax.tree.leaves(sample.function(*floats, *args[sample.differentiable :]))
        return [y for y in results if jnp.issubdtype(y.dtype, jnp.floating)]

    return function


def gradient(sample, *args):
    def loss(*floats):
        return sum(jnp.sin(y).sum() for y in float_results(sample, args)(*floats))

    return jax.grad(loss, tuple(range(sample.differentiable)))(*args[: sample.differentiable])
