import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from support import Native, assert_same_bits, kernel_calls, recorded

import jaxops
from jaxops._reorder import reorder


def recurrent_search(embed, recur, unembed, prompt, **options):
    embed = jnp.asarray(embed)

    def step(tokens, hidden):
        hidden = jnp.tanh(hidden @ recur + embed[tokens])
        return hidden @ unembed, hidden

    hidden = np.zeros((len(prompt), len(recur)), np.float32)
    for column in prompt.T[:-1]:
        hidden = np.tanh(hidden @ recur + np.asarray(embed)[column])
    return jaxops.beam_search(step, hidden, prompt, **options)


def check_recorded(args, expect):
    got = recurrent_search(**args)
    np.testing.assert_array_equal(got.sequences, expect["sequences"], strict=True)
    np.testing.assert_allclose(got.scores, expect["scores"], rtol=1e-5, atol=1e-5)
    np.testing.assert_array_equal(got.lengths, (expect["sequences"] != args["pad_id"]).sum(-1))


PLAIN, CONSTRAINED = (
    recorded("transformers", op) for op in ("beam_search", "beam_search_constrained")
)


@pytest.mark.parametrize(("args", "expect"), PLAIN + CONSTRAINED)
def test_transformers_cases(args, expect):
    check_recorded(args, expect)


def test_transformers_cases_on_the_references(plain_jax):
    for args, expect in PLAIN[:6] + CONSTRAINED[:8]:
        check_recorded(args, expect)


def hashed_step(table, tokens, context):
    """A model whose logits depend on all its history, through exact arithmetic."""
    context = (31 * context + tokens) % len(table)
    return table[context], context


def check_against_plain_search(table, first_tokens, **options):
    beams, steps = options["num_beams"], options["max_new_tokens"]
    got = jaxops.beam_search(
        functools.partial(hashed_step, jnp.asarray(table)),
        np.zeros(len(first_tokens), np.int32),
        first_tokens[:, None],
        pad_id=0,
        num_return_sequences=beams,
        **options,
    )
    log_probs = np.nan_to_num(oracles.log_softmax(table.astype(float)), nan=-np.inf, neginf=-np.inf)

    def log_probs_after(first, tokens):
        return log_probs[functools.reduce(lambda c, t: (31 * c + t) % len(table), tokens, first)]

    for item, first in enumerate(first_tokens):
        pool = oracles.beam_search(functools.partial(log_probs_after, int(first)), **options)
        pool += [(-np.inf, ())] * (beams - len(pool))
        np.testing.assert_allclose(got.scores[item], [s for s, _ in pool], rtol=1e-5, atol=1e-6)
        rows = zip(got.sequences[item].tolist(), got.lengths[item].tolist(), strict=True)
        # Among hundreds of scores some are too close to order in float32.
        arrange = sorted if beams > 100 else list
        assert arrange(rows) == arrange(([*x, *[0] * (steps - len(x))], len(x)) for _, x in pool)


@pytest.mark.parametrize("seed", range(16))
def test_random_searches(seed):
    rng = np.random.default_rng(seed)
    vocab = int(rng.choice([2, 3, 7, 40]))
    table = 2 * rng.standard_normal((100003, vocab), np.float32)
    table[rng.random(table.shape) < 0.2 * (seed % 2)] = -np.inf
    check_against_plain_search(
        table,
        rng.integers(0, vocab, 4),
        num_beams=int(rng.choice([1, 2, 5, 33])),
        max_new_tokens=int(rng.integers(1, 14)),
        eos_id=tuple(rng.permutation(vocab)[: rng.integers(0, 3)].tolist()),
        length_penalty=float(rng.choice([0, 0.6, 1, 2, -0.5])),
        early_stopping=[True, False, "never"][seed % 3],
    )


@pytest.mark.parametrize("beams", [1024, 1400])
def test_very_wide_beams(rng, beams):
    table = 2 * rng.standard_normal((20011, 90), np.float32)
    options = {"num_beams": beams, "max_new_tokens": 4, "eos_id": (1,)}
    check_against_plain_search(table, np.array([3, 4]), **options)


@pytest.fixture
def table(rng):
    return jnp.asarray(2 * rng.standard_normal((1009, 12), np.float32))


def search(step, state, prompt=((2,), (3,)), **options):
    options = {"num_beams": 3, "max_new_tokens": 8, "eos_id": 1} | options
    return jaxops.beam_search(step, state, prompt, **options)


def test_state_axes_scalars_keys_and_empty_leaves(table):
    def step(tokens, state):
        logits, context = hashed_step(state["table"], tokens, state["layers"][1, :, 0])
        assert state["keys"].shape == (6,) and state["empty"].shape == (6, 0)
        layers = state["layers"].at[1, :, 0].set(context)
        return logits, state | {"layers": layers, "time": state["time"] + 1}

    state = {
        "table": table,
        "layers": np.zeros((4, 2, 5), np.int32),
        "time": 0,
        "keys": jax.random.split(jax.random.key(0), 2),
        "empty": np.zeros((2, 0)),
        "nothing": None,
    }
    axes = dict.fromkeys(state, 0) | {"table": None, "layers": -2}
    want = search(functools.partial(hashed_step, table), np.zeros(2, np.int32))
    jax.tree.map(np.testing.assert_array_equal, search(step, state, state_axes=axes), want)


@pytest.mark.parametrize("beams", [2, 5, 33, 300])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((), np.int8), ((7,), np.int8), ((3, 5), np.float16), ((9,), np.float32), ((5000,), np.int32)],
)
def test_state_is_reordered_in_place(rng, beams, shape, dtype):
    x = rng.integers(-100, 100, (2, 3, beams, *shape)).astype(dtype)
    if shape:
        x[..., : shape[-1] // 2] = 1
    parents = rng.integers(beams, size=(3, beams), dtype=np.int32)
    parents[0], parents[1] = np.arange(beams), rng.permutation(beams)
    for got in Native(functools.partial(reorder, axis=1))(x.reshape(2, -1, *shape), parents):
        assert_same_bits(got.reshape(x.shape), x[:, np.arange(3)[:, None], parents])


def test_state_that_step_passes_through_is_not_reordered(table):
    def step(tokens, scale):
        return table[tokens] * scale, scale

    lowered = jax.jit(lambda scale: search(step, scale)).lower(np.ones((2, 12), np.float32))
    assert "jaxops_reorder" not in kernel_calls(lowered)


def test_the_loop_stops_once_every_item_is_closed():
    calls = []

    def step(tokens, state):
        jax.debug.callback(lambda: calls.append(1))
        return jnp.tile(jnp.array([0.0, 9, 0]), (len(tokens), 1)), state

    got = jax.block_until_ready(search(step, (), num_beams=1, max_new_tokens=500))
    jax.effects_barrier()
    assert got.lengths.tolist() == [[1], [1]] and len(calls) == 1


def test_bookkeeping_is_one_kernel_a_step(table):
    lowered = jax.jit(
        lambda: search(functools.partial(hashed_step, table), jnp.zeros(2, int))
    ).lower()
    assert sorted(name for name in kernel_calls(lowered) if name != "jaxops_expand") == [
        "jaxops_beam_search_advance",
        "jaxops_beam_search_decode",
        "jaxops_beam_search_step",
        "jaxops_reorder",
    ]


def test_a_second_eager_call_does_not_compile(table, caplog):
    step = functools.partial(hashed_step, table)
    search(step, np.zeros(2, np.int32))
    with jax.log_compiles():
        search(step, np.ones(2, np.int32))
    assert "Compiling" not in caplog.text


def test_nan_reaches_only_its_own_item(table):
    def step(tokens, scale):
        return table[tokens] * scale[:, None], scale

    got = search(step, np.float32([np.nan, 1]))
    assert np.isnan(got.scores[0, 0])
    assert got.scores[1, 0] == search(step, np.float32([1, 1])).scores[1, 0]


def test_no_gradient_flows_through_the_search(table):
    def loss(table):
        found = search(functools.partial(hashed_step, table), np.zeros(2, np.int32))
        return table[0, 0] + found.scores.sum()

    assert jax.grad(loss)(table).sum() == 1


def test_empty_batch(table):
    got = search(
        functools.partial(hashed_step, table), np.zeros(0, np.int32), np.zeros((0, 1), int)
    )
    assert got.sequences.shape == (0, 1, 8)


def zero_logits(tokens, state):
    return jnp.zeros((len(tokens), 5)), state


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ({"num_beams": 0}, ValueError, "num_beams must be at least 1, got 0"),
        ({"max_new_tokens": 0}, ValueError, "max_new_tokens must be at least 1"),
        ({"num_return_sequences": 4}, ValueError, "num_return_sequences must be at most 3"),
        ({"eos_id": 5}, ValueError, "eos_id must be below the vocabulary size 5"),
        ({"eos_id": [1, -1]}, ValueError, "eos_id must be at least 0"),
        ({"pad_id": None}, TypeError, "pad_id must be a static integer"),
        ({"length_penalty": np.nan}, ValueError, "length_penalty must be finite"),
        ({"early_stopping": "always"}, ValueError, "early_stopping must be True, False or"),
        ({"prompt": [1, 2]}, ValueError, r"prompt must have shape.*\(2,\)"),
        ({"prompt": [[1, 2], [3]]}, ValueError, "prompt must have rows of one length"),
        ({"prompt": [[-1, -1], [3, -1]]}, ValueError, "on the left, but row 1 ends in padding"),
        ({"prompt": [[1.0], [2.0]]}, TypeError, "prompt must have an integer dtype"),
        ({"state": {"h": np.zeros(3)}}, ValueError, r"state\['h'\] must have.*batch size 2"),
        ({"state": {"h": "text"}}, TypeError, r"state\['h'\] must be an array"),
        ({"state_axes": 1}, ValueError, r"state_axes must be an axis of state\['h'\]"),
        ({"state_axes": (0, 0)}, ValueError, "state_axes must be a prefix of state"),
        ({"step": None}, TypeError, "step must be callable"),
        ({"step": lambda t, s: t}, TypeError, r"step must return \(logits, state\)"),
        ({"step": lambda t, s: (jnp.zeros((2, 5)), s)}, ValueError, r"logits of shape.*\(2, 5\)"),
        ({"step": lambda t, s: (t[:, None], s)}, TypeError, "logits of a float dtype"),
        ({"step": lambda t, s: zero_logits(t, {})}, TypeError, r"state\['h'\].*as nothing"),
        ({"step": lambda t, s: zero_logits(t, {"h": t})}, TypeError, r"float32\[6\].*int32\[6\]"),
    ],
)
def test_errors(args, error, message):
    with pytest.raises(error, match=message):
        search(**{"step": zero_logits, "state": {"h": np.zeros(2)}} | args)
