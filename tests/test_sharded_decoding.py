"""Selection over a sharded vocabulary, and searches on a mesh, on virtual CPU devices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from op_table import RULES, assert_close
from support import assert_same_bits, largest_collective, patterns

import jaxops

KINDS = ["auto", "explicit", "manual"]
UNEVEN = [*((kind, 1000) for kind in KINDS), ("auto", 1001), ("auto", 5)]


@pytest.fixture(autouse=True)
def on_the_cpu():
    """The mesh is made of CPU devices, so the answers that it is compared with come from one."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def run_on_mesh(kind, function, args, specs, axis_option=None):
    """Returns the results, the most elements in any collective, and the compiled program."""
    types = (AxisType.Explicit if kind == "explicit" else AxisType.Auto,) * 2
    mesh = jax.make_mesh((2, 4), ("data", "model"), types, devices=jax.devices("cpu"))

    def place(x, spec):
        sharding = NamedSharding(mesh, spec)
        even = all(
            n % mesh.shape[name] == 0 for n, name in zip(x.shape, spec, strict=False) if name
        )
        return jax.device_put(x, sharding if even else NamedSharding(mesh, P()))

    def constrained(*args):
        # Arguments cannot be sharded unevenly, but values inside a program can.
        shardings = [NamedSharding(mesh, spec) for spec in specs]
        return function(*jax.lax.with_sharding_constraint(list(args), shardings))

    program = constrained if kind == "auto" else function
    if kind == "manual":
        local = functools.partial(function, **{axis_option: "model"} if axis_option else {})
        program = jax.shard_map(local, mesh=mesh, in_specs=tuple(specs), out_specs=P("data"))
    args = list(map(place, map(np.asarray, args), specs, strict=True))
    with jax.set_mesh(mesh):
        compiled = jax.jit(program).lower(*args).compile()
    text = compiled.as_text()
    return compiled(*args), largest_collective(text), text


@pytest.mark.parametrize(("kind", "n"), UNEVEN)
@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8])
def test_top_k_exchanges_only_candidates(rng, kind, n, largest, dtype):
    x = np.stack(
        [np.clip(row, -128, 127) for row in patterns(rng, (n,)).values()] + [np.full(n, 127)]
    ).astype(dtype)
    if dtype == np.float32:
        x[-2:] = np.array([[0xFFFFFFFF], [0x7FFFFFFF]], np.uint32).view(dtype)
    if dtype == jnp.bfloat16:
        x[-2:] = [[-np.nan], [np.nan]]
    top_k = functools.partial(jaxops.top_k, k=5, largest=largest)
    got, exchanged, text = run_on_mesh(
        kind, top_k, [x], [P("data", "model")], axis_option="axis_name"
    )
    jax.tree.map(assert_same_bits, got, top_k(x))
    assert "jaxops_top_k" in text and exchanged <= 4 * 4 * 5


def step(logits, scores, finished, **options):
    return jaxops.beam_search_step(logits, scores, 6, finished=finished, end_id=4, **options)


STEP_SPECS = P("data", None, "model"), P("data"), P("data")


@pytest.mark.parametrize(("kind", "vocab"), UNEVEN)
@pytest.mark.parametrize("normalize", [True, False])
def test_a_step_exchanges_only_candidates_and_normalisers(rng, kind, vocab, normalize):
    logits = np.stack([*patterns(rng, (3, vocab)).values(), np.full((3, vocab), -np.inf)]).astype(
        np.float32
    )
    scores, finished = np.float32([[0, 0, -1]] * 8), np.zeros((8, 3), bool)
    scores[1, 1:], finished[0, 1], finished[3] = -np.inf, True, True
    function = functools.partial(step, normalize=normalize)
    got, exchanged, text = run_on_mesh(
        kind, function, [logits, scores, finished], STEP_SPECS, axis_option="axis_name"
    )
    assert_close(got, function(logits, scores, finished))
    assert "jaxops_beam_search_step" in text and exchanged <= 4 * 4 * (6 + 3 * 3)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_gradients_over_a_sharded_vocabulary(rng, kind):
    def loss(logits, scores, finished):
        return (
            jnp.sin(step(logits, scores, finished).scores).sum()
            + jnp.sin(jaxops.top_k(logits, 3)[0]).sum()
        )

    args = (
        *(rng.standard_normal(shape, np.float32) for shape in [(4, 3, 40), (4, 3)]),
        rng.random((4, 3)) < 0.3,
    )
    gradient = jax.grad(loss, (0, 1))
    assert_close(run_on_mesh(kind, gradient, args, STEP_SPECS)[0], gradient(*args))


def search(unembed, keys, prompt, *, vocab_axis_name=None, heads_axis=None, **options):
    """A model whose heads and vocabulary can both be sharded."""

    def step(tokens, state):
        cache, total = state
        x = jnp.sin(total + tokens[:, None, None] * jnp.arange(8.0))
        attended, cache = jaxops.decode_attention(x, cache, x, jnp.cos(x))
        if axis := heads_axis or vocab_axis_name:
            hidden = jax.lax.psum(attended.sum(axis=1), axis)
        else:
            hidden = attended.sum(axis=1)
        return hidden @ unembed, (cache, total + attended)

    state = jaxops.kv_cache(keys, -keys, capacity=6), keys[:, 0]
    options = {
        "num_beams": 3,
        "max_new_tokens": 6,
        "eos_id": 1,
        "num_return_sequences": 2,
    } | options
    return jaxops.beam_search(step, state, prompt, vocab_axis_name=vocab_axis_name, **options)


def search_args(rng, vocab, batch=4):
    floats = (rng.standard_normal(shape, np.float32) for shape in [(8, vocab), (batch, 5, 4, 8)])
    return *floats, rng.integers(vocab, size=(batch, 3), dtype=np.int32)


OPTIONS = {
    "plain": {},
    "no end token": {"eos_id": None},
    "constraints": RULES | {"return_log_probs": True},
    "tree": {"allowed": jaxops.prefix_tree(np.random.default_rng(0).integers(2, 1000, (99, 3)), 1)},
    "process": RULES | {"process": lambda log_probs, tokens, t: log_probs * t},
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_a_sharded_batch_needs_only_the_stop_test_and_keeps_the_cache_in_place(rng, kind, options):
    function, args = functools.partial(search, **options), search_args(rng, 1000)
    got, exchanged, text = run_on_mesh(kind, function, args, [P(), P("data"), P("data")])
    assert_close(got, function(*args))
    assert exchanged == (kind != "manual" and "eos_id" not in options)
    assert re.search(r"jaxops_cache_append_attention.*output_to_operand_aliasing", text)


@pytest.mark.parametrize(("kind", "vocab"), UNEVEN[:4])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_a_tensor_parallel_search_never_exchanges_logits_or_the_cache(rng, kind, vocab, options):
    function, args = functools.partial(search, **options), search_args(rng, vocab)
    specs = P(None, "model"), P("data", None, "model"), P("data")
    got, exchanged, _ = run_on_mesh(kind, function, args, specs, axis_option="vocab_axis_name")
    assert_close(got, function(*args))
    assert exchanged <= 2 * 4 * (6 + 3 * 3)


@pytest.mark.parametrize("kind", ["explicit", "manual"])
@pytest.mark.parametrize("sharded", ["prompt", "state", "weights"])
@pytest.mark.parametrize("eos_id", [None, 1])
def test_one_input_with_a_sharded_batch_is_enough(rng, kind, sharded, eos_id):
    def function(rates):
        def given(name, value):
            return value + jnp.zeros_like(rates, value.dtype) if name == sharded else value

        def step(tokens, state):
            x = jnp.sin(state[0] + tokens[:, None] * jnp.arange(8.0))[:, None]
            attended, cache = jaxops.decode_attention(x, state[1], x, x)
            scale = jaxops.expand(rates, (1, 3)).ravel()[:, None] if sharded == "weights" else 3
            return scale * attended[:, 0], (attended[:, 0], cache)

        keys = jnp.ones((len(rates), 2, 1, 8))
        state = given("state", jnp.ones((len(rates), 8))), jaxops.kv_cache(keys, keys, capacity=4)
        prompt = given("prompt", jnp.full((len(rates), 1), 2))
        options = {"num_beams": 3, "max_new_tokens": 4, "eos_id": eos_id, "return_log_probs": True}
        return jaxops.beam_search(step, state, prompt, **options)

    rates = rng.uniform(1, 4, (4, 1)).astype(np.float32)
    got, exchanged, _ = run_on_mesh(kind, function, [rates], [P("data")])
    assert_close(got, function(rates))
    assert exchanged <= 1


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_sharded_heads_with_replicated_logits_give_replicated_results(rng, options):
    def function(*args, axis=None):
        return search(*args, heads_axis=axis, **options)

    args, specs = search_args(rng, 1000), (P(), P("data", None, "model"), P("data"))
    got, _, _ = run_on_mesh("manual", function, args, specs, axis_option="axis")
    assert_close(got, function(*args))


def test_attention_with_batch_and_heads_both_sharded_explicitly(rng):
    def attend(query, keys):
        return jaxops.decode_attention(query, jaxops.kv_cache(keys, -keys))[0]

    args = [rng.standard_normal(shape, np.float32) for shape in [(6, 8, 16), (2, 5, 4, 16)]]
    got, _, _ = run_on_mesh(
        "explicit", attend, args, (P("data", "model"), P("data", None, "model"))
    )
    assert_close(got, attend(*args))


def test_a_sharded_vocabulary_leaves_the_state_replicated(rng):
    def function(unembed, hidden, prompt, axis=None):
        def step(tokens, hidden):
            start = jnp.ones((1, 8)) * tokens[:, None]
            x, _ = jax.lax.scan(lambda x, _: (jnp.sin(x + hidden), None), start, length=2)
            return x @ unembed, x

        options = {"num_beams": 3, "max_new_tokens": 4, "vocab_axis_name": axis}
        return jaxops.beam_search(step, hidden, prompt, **options)

    unembed, keys, prompt = search_args(rng, 40)
    args, specs = (unembed, keys[:, 0, 0], prompt), (P(None, "model"), P("data"), P("data"))
    assert_close(run_on_mesh("manual", function, args, specs, "axis")[0], function(*args))


def test_an_uneven_batch_gives_the_same_tokens(rng):
    function, args = functools.partial(search, **RULES), search_args(rng, 1000, batch=3)
    assert_close(
        run_on_mesh("auto", function, args, [P(), P("data"), P("data")])[0], function(*args)
    )


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_empty_operands_and_results(kind):
    def empty(x):
        return jaxops.top_k(x, 0), jaxops.softmax(x[:, :0]), jaxops.expand(x[:, :0], (1, 2))

    got, _, _ = run_on_mesh(kind, empty, [np.ones((4, 3), np.float32)], [P("data")])
    assert [y.shape for y in jax.tree.leaves(got)] == [(4, 0)] * 4


def test_an_axis_name_outside_shard_map_is_refused():
    with pytest.raises(ValueError, match="axis_name must name axes of an enclosing shard_map"):
        jaxops.top_k(np.ones(4), 1, axis_name="model")
