"""No op relies on implicit promotion, which users can turn off."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from op_table import RULES, SAMPLES, TREE, assert_close, gradient

import jaxops

SINGLE_OPS = {name: x for name, x in SAMPLES.items() if name.split(",")[0] != "beam_search"}


@pytest.fixture(params=["kernel", "reference"])
def assert_same_when_strict(request):
    if request.param == "reference":
        request.getfixturevalue("plain_jax")

    def check(function, *args):
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            got = jax.jit(function)(*args)
        assert_close(*jax.tree.map(np.float32, (got, jax.jit(function)(*args))))

    return check


@pytest.mark.parametrize("sample", SINGLE_OPS.values(), ids=SINGLE_OPS)
def test_ops_and_their_second_derivatives(sample, assert_same_when_strict):
    def function(x, *rest):
        if not sample.differentiable:
            return sample.function(x, *rest)
        return jax.jvp(lambda x: gradient(sample, x, *rest), [x], [x])

    floats = (x.astype(jnp.bfloat16) if x.dtype == np.float32 else x for x in sample.args())
    assert_same_when_strict(function, *floats)


@pytest.mark.parametrize("process", [None, lambda x, tokens, t: x], ids=["fused", "processed"])
def test_a_search_with_everything(process, assert_same_when_strict):
    def step(tokens, state):
        x = jnp.sin(tokens.astype(np.float32)[:, None, None] * state[1])
        attended, cache = jaxops.decode_attention(x, state[0], x, x)
        return attended[:, 0].astype(jnp.bfloat16), (cache, attended)

    keys = jnp.arange(16.0).reshape(2, 1, 1, 8)
    options = {"num_beams": 3, "max_new_tokens": 5, "eos_id": 1, "return_log_probs": True} | RULES
    search = functools.partial(jaxops.beam_search, step, allowed=TREE, process=process, **options)
    state = jaxops.kv_cache(keys, keys, capacity=5), keys[:, 0]
    assert_same_when_strict(search, state, jnp.array([[2], [3]]))
