import dataclasses
import json
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from jax import lax
from support import Native, assert_same_bits

import jaxops

# Results are weighted means of values near 1. In 16 bits the weights and the result are rounded.
TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 3e-3, "bfloat16": 2.4e-2}


class Shape(NamedTuple):
    batch: int = 2
    beams: int = 4
    kv_heads: int = 2
    group: int = 1
    size: int = 64
    prompt: int = 21
    steps: int = 6
    dtype: str = "float32"
    biased: bool = False


def check_against_a_gathered_cache(shape, run=Native):
    batch, beams, kv_heads, group, size, prompt, steps, dtype, biased = shape
    rng, rows, heads = np.random.default_rng(size), batch * beams, kv_heads * group

    def draw(*shape):
        return rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))

    keys, values = draw(2, batch, prompt, kv_heads, size)
    mask = (np.arange(prompt) >= rng.integers(prompt + 1, size=(batch, 1))) | (
        np.arange(batch) == 0
    )[:, None]
    mask &= rng.random(mask.shape) < 0.9
    keys[~mask] = values[~mask] = np.nan
    queries, fresh = draw(steps, rows, heads, size), draw(steps, 2, rows, kv_heads, size)
    parents = rng.integers(beams, size=(steps, batch, beams))
    bias = draw(batch, heads, prompt + steps + 1) if biased else None

    def decode(keys, values, mask, bias, *inputs):
        def step(cache, inputs):
            query, (key, value), parents = inputs
            _, cache = jaxops.decode_attention(query, cache, value, key, layer=0)
            attended, cache = jaxops.decode_attention(query, cache, key, value, layer=1, bias=bias)
            return cache.reorder(parents), attended

        cache = jaxops.kv_cache([values, keys], [keys, values], capacity=steps + 1, mask=mask)
        return lax.scan(step, cache.with_beams(beams), inputs)[1]

    results = run(decode)(keys, values, mask, bias, queries, fresh, parents)
    keys, values, mask = (x.repeat(beams, 0) for x in (keys, values, mask))
    for t in range(steps):
        keys, values = (
            np.concatenate([x, y[:, None]], 1)
            for x, y in zip((keys, values), fresh[t], strict=True)
        )
        mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=True)
        if t < 3 or t >= steps - 3:
            added = bias[..., : prompt + t + 1].astype(float).repeat(beams, 0) if biased else 0
            want = oracles.attention(queries[t], keys, values, mask, size**-0.5, added)
            for got in results:
                np.testing.assert_allclose(got[t].astype(float), want, 0, TOLERANCE[dtype])
        picks = (parents[t] + beams * np.arange(batch)[:, None]).ravel()
        keys, values = keys[picks], values[picks]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("size", [32, 64, 80, 128, 200, 256])
@pytest.mark.parametrize("prompt", [21, 530])
def test_head_sizes(size, dtype, prompt):
    check_against_a_gathered_cache(
        Shape(size=size, prompt=prompt, dtype=dtype, group=1 + size % 3, biased=size < 99)
    )


@pytest.mark.parametrize(
    "shape",
    [
        Shape(prompt=0, biased=True),
        Shape(beams=1, prompt=1),
        Shape(beams=5, group=4, dtype="bfloat16"),
        Shape(beams=2, group=19, kv_heads=1, dtype="float16", biased=True),
        Shape(beams=37, size=32, batch=1),
        Shape(size=5),
        Shape(size=12),
        Shape(size=264, dtype="bfloat16"),
        # Long enough to be split, and to need several lists.
        Shape(batch=1, kv_heads=1, prompt=2600, beams=3, biased=True),
        Shape(batch=2, kv_heads=1, prompt=1100, beams=5, group=4, size=128, dtype="bfloat16"),
        Shape(batch=1, kv_heads=1, beams=16, steps=140, size=8, dtype="bfloat16"),
        # A query takes part of a warp, or a cluster.
        Shape(batch=3, beams=3, size=32, prompt=0, steps=1),
        Shape(batch=37, beams=3, group=3, size=24, prompt=2, steps=4, dtype="float16", biased=True),
        Shape(batch=1, beams=2, kv_heads=1, size=200, prompt=150, biased=True),
        Shape(batch=1, beams=1, kv_heads=3, prompt=3000, dtype="bfloat16"),
        # A cluster shares out the rows of a tile.
        Shape(batch=2, beams=7, group=2, size=80, prompt=400, biased=True),
        Shape(batch=5, beams=3, kv_heads=8, prompt=500, dtype="float16"),
        # So many heads that each gets few warps.
        Shape(batch=35, kv_heads=16, prompt=300, steps=2, beams=2, size=8, dtype="float16"),
    ],
    ids=str,
)
def test_regimes(shape):
    # Some of these have no CUDA kernel.
    has_kernel = jax.default_backend() == "cpu" or shape.size in range(8, 257, 8)
    check_against_a_gathered_cache(shape, Native if has_kernel else plainly)


def plainly(function):
    return lambda *args: [jax.jit(function)(*args)]


def test_float64(x64):
    check_against_a_gathered_cache(Shape(dtype="float64", biased=True), plainly)


def test_the_reference(plain_jax):
    check_against_a_gathered_cache(Shape(group=2, biased=True), plainly)
    check_against_a_gathered_cache(Shape(prompt=0, dtype="bfloat16"), plainly)


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes(seed):
    rng = np.random.default_rng(seed)
    batch, beams, kv_heads, group, size, prompt, steps = rng.integers(
        1, [4, 12, 4, 7, 33, 200, 60]
    ).tolist()
    dtype = ["float32", "bfloat16", "float16"][seed % 3]
    check_against_a_gathered_cache(
        Shape(batch, beams, kv_heads, group, 8 * size, prompt, steps, dtype, seed % 2)
    )


@pytest.fixture(params=["kernel", "reference"])
def either_way(request):
    if request.param == "reference":
        request.getfixturevalue("plain_jax")


@pytest.mark.parametrize("beams", [1, 5])
def test_cross_attention_serves_any_beams_and_gives_zero_when_fully_masked(rng, beams, either_way):
    keys, values = rng.standard_normal((2, 3, 1500, 2, 64), np.float32)
    query, mask = (
        rng.standard_normal((3 * beams, 2, 64), np.float32),
        np.arange(1500) < [[1500], [0], [7]],
    )
    got, _ = jaxops.decode_attention(query, jaxops.kv_cache(keys, values, mask=mask), scale=0.1)
    want = oracles.attention(query, *(x.repeat(beams, 0) for x in (keys, values, mask)), 0.1)
    np.testing.assert_allclose(got, want, 0, TOLERANCE["float32"])


ROWS = np.ones((2, 2, 8), np.float32)


def small_cache(layers=1, **options):
    return jaxops.kv_cache(*np.ones((2, layers, 2, 3, 2, 8), np.float32), **options)


def test_past_the_capacity_nothing_is_written_and_the_result_is_nan(either_way):
    attended, full = jaxops.decode_attention(ROWS, small_cache(capacity=1), ROWS, ROWS)
    np.testing.assert_allclose(attended, 1, 1e-6)
    attended, after = jaxops.decode_attention(ROWS, full, 2 * ROWS, 2 * ROWS)
    assert np.isnan(attended).all()
    assert_same_bits(after.keys, full.keys)


@pytest.mark.parametrize("layer", [-1, 1, 2, 2**31 - 1])
def test_a_traced_layer_out_of_range_or_out_of_turn_gives_nan(layer, either_way):
    attend = jax.jit(
        lambda cache, layer: jaxops.decode_attention(ROWS, cache, ROWS, ROWS, layer=layer)
    )
    attended, after = attend(small_cache(2, capacity=2), layer)
    assert np.isnan(attended).all() and not after.keys.any()


def test_unfilled_positions_and_dead_branches_are_not_read(either_way):
    rows = np.ones((4, 2, 8), np.float32)
    poisoned = np.where(np.arange(4)[:, None, None] % 2, np.float32(np.nan), rows)
    cache = small_cache(capacity=5).with_beams(2)
    cache = dataclasses.replace(cache, keys=cache.keys + np.nan, values=cache.values + np.nan)
    _, cache = jaxops.decode_attention(rows, cache, poisoned, poisoned)
    attended, _ = jaxops.decode_attention(rows, cache.reorder(np.zeros((2, 2), int)), rows, rows)
    np.testing.assert_allclose(attended, 1, 1e-6)


def test_parents_out_of_range_stay_in_bounds():
    rows = np.ones((4, 2, 8), np.float32)
    _, cache = jaxops.decode_attention(rows, small_cache(capacity=2).with_beams(2), rows, rows)
    attended, _ = jaxops.decode_attention(rows, cache.reorder([[2**30, -9], [2, 0]]), rows, rows)
    np.testing.assert_allclose(attended, 1, 1e-6)


def test_an_empty_batch():
    nothing = np.zeros((0, 2, 8), np.float32)
    cache = jaxops.kv_cache(nothing[:, None], nothing[:, None], capacity=2)
    assert jaxops.decode_attention(nothing, cache, nothing, nothing)[0].shape == (0, 2, 8)


LAYERS, HEADS, SIZE, VOCAB, STEPS = 3, 2, 16, 23, 9


def transformer(weights, attend):
    """`attend(query, cache, key, value, layer)` is all that differs between the two caches."""
    embedding, projections = weights

    def step(tokens, cache):
        def block(carry, inputs):
            (x, cache), (layer, projection) = carry, inputs
            query, key, value = (x @ projection).reshape(3, -1, HEADS, SIZE)
            attended, cache = attend(query, cache, key, value, layer=layer)
            return (jnp.tanh(x + attended.reshape(x.shape)), cache), None

        (x, cache), _ = lax.scan(
            block, (embedding[tokens], cache), (jnp.arange(LAYERS), projections)
        )
        return x @ embedding.T / 4, cache

    return step


def attend_to_own_cache(query, cache, key, value, layer):
    filled, keys, values = cache
    filled += layer == 0
    keys, values = (
        keys.at[layer, :, filled - 1].set(key),
        values.at[layer, :, filled - 1].set(value),
    )
    mask = jnp.arange(keys.shape[2]) < filled
    attended = jax.nn.dot_product_attention(query[:, None], keys[layer], values[layer], mask=mask)
    return attended[:, 0], (filled, keys, values)


def search(weights, prompt, own_cache, beams=4):
    """Feeds the prompt through `step` too, with no search around it."""
    zeros = jnp.zeros((LAYERS, len(prompt), prompt.shape[1] + STEPS, HEADS, SIZE))
    if own_cache:
        step, cache = transformer(weights, attend_to_own_cache), (0, zeros, zeros)
    else:
        step = transformer(weights, jaxops.decode_attention)
        cache = jaxops.kv_cache(zeros[:, :, :0], zeros[:, :, :0], capacity=zeros.shape[2])
    cache, _ = lax.scan(lambda cache, tokens: step(tokens, cache)[::-1], cache, prompt.T[:-1])

    def nested(tokens, state):
        logits, cache = step(tokens, state["deep"][0])
        return logits, {"deep": [cache]}

    options = {"num_beams": beams, "num_return_sequences": beams, "max_new_tokens": STEPS}
    return jaxops.beam_search(nested, {"deep": [cache]}, prompt, eos_id=1, state_axes=1, **options)


@pytest.fixture
def inputs(rng):
    width = HEADS * SIZE
    weights = (
        rng.standard_normal((VOCAB, width)),
        rng.standard_normal((LAYERS, 3, width, width)) / 3,
    )
    return jax.device_put((weights, rng.integers(VOCAB, size=(3, 4))))


@pytest.mark.parametrize("beams", [1, 4])
def test_a_search_over_scanned_layers_agrees_with_a_gathered_cache(inputs, beams):
    got, want = (
        jax.jit(search, static_argnums=(2, 3))(*inputs, own, beams) for own in (False, True)
    )
    np.testing.assert_array_equal(got.sequences, want.sequences)
    np.testing.assert_allclose(got.scores, want.scores, 1e-4)


@pytest.mark.parametrize("own_cache", [False, True])
def test_the_compiled_loop_never_copies_the_cache(inputs, own_cache):
    text = jax.jit(search, static_argnums=2).lower(*inputs, own_cache).compile().as_text()
    loops = text[: text.index("\nENTRY")]
    copied = [
        np.prod(json.loads(shape)) for shape in re.findall(r"f32(\[[\d,]+\])\S* copy\(", loops)
    ]
    assert "jaxops_reorder" in loops if own_cache else "jaxops_cache_append_attention" in loops
    assert max(copied, default=0) < LAYERS * 3 * 4 * STEPS * HEADS * SIZE


def test_a_new_caches_keys_and_values_are_told_apart_under_scan(rng):
    def attend(prompt):
        cache = jaxops.kv_cache(prompt, prompt, capacity=1)
        rows = jnp.ones((8, 2, 8))
        return jaxops.decode_attention(rows, cache, rows, -rows)[1]

    scanned = jax.jit(lambda prompts: lax.map(attend, prompts))
    prompts = rng.standard_normal((2, 8, 4, 2, 8), np.float32)
    assert "optimization_barrier" in scanned.lower(prompts).as_text()
    caches = scanned(prompts)
    assert (caches.keys == 1).all() and (caches.values == -1).all()


def test_a_search_refuses_a_cache_that_would_overflow():
    def step(tokens, state):
        rows = jnp.ones((len(tokens), 2, 8))
        attended, cache = jaxops.decode_attention(rows, state["cache"], rows, rows)
        return attended[:, 0], {"cache": cache}

    options = {"num_beams": 2, "max_new_tokens": 4}
    with pytest.raises(
        ValueError, match=r"state\['cache'\] must have a capacity of at least.* 4, got 3"
    ):
        jaxops.beam_search(step, {"cache": small_cache(capacity=3)}, [[1], [1]], **options)
    with pytest.raises(
        ValueError, match=r"state\['cache'\] must be a cache of the prompt's batch size 1"
    ):
        jaxops.beam_search(step, {"cache": small_cache(capacity=4)}, [[1]], **options)
    _, used = jaxops.decode_attention(ROWS, small_cache(capacity=4), ROWS, ROWS)
    with pytest.raises(ValueError, match="= 4 plus the 1 that it holds, got 4"):
        jaxops.beam_search(step, {"cache": used}, [[1], [1]], **options)


@pytest.mark.parametrize("in_state", [True, False])
def test_a_search_refuses_a_step_that_drops_what_it_appends(in_state):
    cache = small_cache(capacity=4)

    def step(tokens, state):
        return jaxops.decode_attention(ROWS, state or cache, ROWS, ROWS)[0][:, 0], state

    with pytest.raises(ValueError, match="step appends to a KVCache but does not return it"):
        jaxops.beam_search(
            step, cache if in_state else (), [[1], [1]], num_beams=1, max_new_tokens=4
        )


def test_differentiating_is_refused():
    with pytest.raises(TypeError, match="decode_attention is for inference"):
        jax.grad(lambda query: jaxops.decode_attention(query, small_cache())[0].sum())(ROWS)


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ({"cache": ROWS}, TypeError, "cache must be a KVCache"),
        ({"value": None}, ValueError, "key and value must be given together"),
        ({"layer": None}, ValueError, "layer must be given for a cache of 2 layers"),
        ({"layer": 2}, ValueError, "layer must be at most 1"),
        ({"query": ROWS[:, :1]}, ValueError, r"query must have shape.*multiple of 2"),
        ({"query": ROWS.repeat(2, 0)}, ValueError, "belongs in the state"),
        ({"query": ROWS.astype(int)}, TypeError, "query must have float32"),
        ({"key": ROWS[..., :4]}, ValueError, r"key must have shape \(2, 2, 8\)"),
        ({"bias": np.zeros(3)}, ValueError, r"bias must broadcast to \(2, 2, 4\)"),
        ({"scale": "big"}, TypeError, "scale must be a static number"),
    ],
)
def test_errors_of_attention(args, error, message):
    good = {
        "query": ROWS,
        "cache": small_cache(2, capacity=1),
        "key": ROWS,
        "value": ROWS,
        "layer": 0,
    }
    with pytest.raises(error, match=message):
        jaxops.decode_attention(**good | args)


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ({"keys": ROWS}, ValueError, "keys must have shape"),
        ({"keys": []}, ValueError, "keys must hold one or more layers of one shape"),
        ({"values": ROWS}, ValueError, "values must have shape"),
        (
            {"values": ROWS[None].astype(np.float16)},
            TypeError,
            "values must have the dtype of keys",
        ),
        ({"mask": np.ones((1, 3), bool)}, ValueError, r"mask must have shape \(1, 2\)"),
        ({"capacity": -1}, ValueError, "capacity must be at least 0"),
    ],
)
def test_errors_of_the_cache(args, error, message):
    with pytest.raises(error, match=message):
        jaxops.kv_cache(**{"keys": ROWS[None], "values": ROWS[None]} | args)


def test_appending_needs_capacity():
    with pytest.raises(ValueError, match="need a cache with some capacity"):
        jaxops.decode_attention(ROWS, small_cache(), ROWS, ROWS)
