"""Arrays past 2^31 elements. These need about 30 GB, so they run only with `-m large`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops

pytestmark = pytest.mark.large


def spikes(shape, dtype, places, values):
    return jax.jit(lambda: jnp.zeros(shape, dtype).at[places].set(np.array(values, dtype)))()


def test_top_k_of_many_rows():
    x = spikes((3, 2**30), np.int8, ([2, 2, 0], [2**30 - 1, 5, 77]), [9, 4, 1])
    for k in (3, 5000):
        values, indices = jaxops.top_k(x, k)
        assert values[:, :3].tolist() == [[1, 0, 0], [0, 0, 0], [9, 4, 0]]
        assert indices[:, :3].tolist() == [[77, 0, 1], [0, 1, 2], [2**30 - 1, 5, 0]]


def test_top_k_of_a_billion_floats_needs_little_workspace():
    places = np.random.default_rng(0).choice(10**9, 100, replace=False)
    x = spikes((10**9,), np.float32, places, np.arange(100, 0, -1))
    compiled = jax.jit(lambda x: jaxops.top_k(x, 100)).lower(x).compile()
    np.testing.assert_array_equal(compiled(x)[1], places)
    assert compiled.memory_analysis().temp_size_in_bytes < 0.02 * x.nbytes


def test_beam_search_step():
    vocab = 2**28 + 1
    logits = spikes((3, 3, vocab), jnp.bfloat16, (2, 2, vocab - 1), 64)
    got = jaxops.beam_search_step(logits, jnp.zeros((3, 3)), 1)
    assert (got.ids.ravel().tolist(), got.parent_idx[2, 0]) == ([0, 0, vocab - 1], 2)
    np.testing.assert_allclose(got.scores.ravel(), [-np.log(vocab)] * 2 + [0], rtol=1e-6, atol=1e-6)


def test_gather_and_its_gradient():
    width = 2**29 + 1
    x = spikes((5, width), jnp.bfloat16, ([4, 1], [width - 1, 0]), [7, 3])
    picked, pull_back = jax.vjp(lambda x: jaxops.gather(x, np.array([1, 0, 0, 4, 4])), x)
    del x
    assert (picked[:, 0].tolist(), picked[:, -1].tolist()) == ([3, 0, 0, 0, 0], [0, 0, 0, 7, 7])
    assert pull_back(picked)[0][:, -1].tolist() == [0, 0, 0, 0, 14]


def test_beam_search_decode():
    shape = (4, 2**27 + 1, 4)
    ids = spikes(shape, np.int32, (3, -1, 2), 5)
    got = jaxops.beam_search_decode(ids, ids)
    assert got[:, -1, 2].tolist() == [-1, -1, -1, 5] and not got[:, -1, 1].any()


@pytest.mark.parametrize("shape", [(2**16 + 1, 2**15), (5, 2**29 + 1), (2**28 + 1, 8)])
@pytest.mark.parametrize("axis", [0, 1])
def test_softmax(shape, axis):
    y = jaxops.softmax(spikes(shape, jnp.bfloat16, (-1, -1), 80), axis)
    np.testing.assert_allclose([float(y[0, 0]), float(y[-1, -1])], [1 / shape[axis], 1], rtol=2**-8)


def test_gelu():
    y = jaxops.gelu(
        spikes((2**16 + 1, 2**15), jnp.bfloat16, (-1, -1), 8), bias=jnp.full(2**15, 8, jnp.bfloat16)
    )
    assert (y[-1, -2], y[-1, -1]) == (8, 16)


def test_expand_and_its_gradient():
    x = jnp.array([[1, 2, 4]], jnp.bfloat16)
    tiled, pull_back = jax.vjp(lambda x: jaxops.expand(x, (2**10, 2**20)), x)
    assert tiled[-1, -3:].tolist() == [1, 2, 4]
    assert pull_back(tiled)[0].tolist() == [[2**30, 2**31, 2**32]]


def test_sequence_expand_and_its_gradient():
    x, repeats = jnp.array([1, 2, 4], jnp.bfloat16), [2**30, 2**30, 2**29]
    out, pull_back = jax.vjp(lambda x: jaxops.sequence_expand(x, repeats), x)
    ends = jax.jit(
        lambda out: [jax.lax.slice(out, [i], [i + 1])[0] for i in (2**31 - 1, 2**31, len(out) - 1)]
    )
    assert ends(out) == [2, 4, 4]
    assert pull_back(out)[0].tolist() == [2**30, 2**31, 2**31]


@pytest.mark.parametrize("length", [1, 2])
def test_many_sequences_and_their_gradient(length):
    rows, width = 2**21, 345
    labels = jnp.arange(rows) % 61
    repeats = np.resize(np.int32([2, 0, 7]), rows // length)
    repeats[-1] = 5000
    offsets = None if length == 1 else np.arange(0, rows + 1, length, dtype=np.int32)
    x = jnp.broadcast_to(labels[:, None].astype(jnp.bfloat16), (rows, width))
    out, pull_back = jax.vjp(lambda x: jaxops.sequence_expand(x, repeats, offsets), x)
    want = np.repeat(np.reshape(labels, (-1, length)), repeats, axis=0).ravel()
    sums = (labels * np.repeat(repeats, length)).astype(jnp.bfloat16)
    assert out.size > 2**31
    for got, column in [(out, want), (pull_back(out)[0], sums)]:
        assert jax.jit(lambda got, column: (got == column[:, None]).all())(got, column)


def test_attention_over_a_long_prompt_and_a_large_cache():
    """The last layer of each lies past element 2^31."""
    rows, length = jnp.ones((1, 1, 128), jnp.bfloat16), 2**14

    @jax.jit
    def attend(prompt, capacity):
        cache = jaxops.kv_cache(prompt, prompt, capacity=len(capacity))
        _, cache = jaxops.decode_attention(rows, cache, rows, rows, layer=0)
        attended, cache = jaxops.decode_attention(rows, cache, 4 * rows, 3 * rows, layer=2**10)
        return attended[0, 0, -1], cache.values[-1, 0, 0, 0, 0, -1]

    shape = 2**10 + 1, 1, length, 1, 128
    assert attend(spikes(shape, jnp.bfloat16, (-1, 0, -1), 9), np.zeros(1)) == (9, 3)
    assert attend(jnp.zeros((2**10 + 1, 1, 1, 1, 128), jnp.bfloat16), np.zeros(length)) == (3, 3)


def test_a_search_reorders_a_large_state():
    def step(tokens, state):
        t, marks = state
        logits = jnp.where(t == 0, jnp.array([1.0, 0, -9]), 99.0 * (marks[:, -1:] == jnp.arange(3)))
        # At the second step the beam that took token 1 becomes the parent of the best.
        logits = jnp.where((t == 1) & (tokens[:, None] == 1), jnp.array([-9.0, -9, 9]), logits)
        logits = jnp.where((t == 1) & (tokens[:, None] == 0), 0, logits)
        last = jnp.where(t == 1, tokens.astype(np.int8), marks[:, -1])
        return logits, (t + 1, jax.lax.dynamic_update_slice(marks, last[:, None], (0, 2**30)))

    state = 0, jnp.zeros((1, 2**30 + 1), np.int8)
    found = jaxops.beam_search(step, state, [[0]], num_beams=2, max_new_tokens=3)
    assert found.sequences.tolist() == [[[1, 2, 1]]]


def test_constraints_on_many_rows():
    vocab, batch = 2**20 + 1, 2**11

    def step(tokens, state):
        return jnp.zeros((batch, vocab), jnp.bfloat16).at[:, -3:].set(
            jnp.bfloat16([1, 2, 3])
        ), state

    rules = {"suppress_tokens": [vocab - 1], "no_repeat_ngram_size": 1}
    prompt = np.zeros((batch, 1), np.int32)
    found = jaxops.beam_search(step, (), prompt, num_beams=1, max_new_tokens=2, **rules)
    assert found.sequences[-1].tolist() == [[vocab - 2, vocab - 3]]
