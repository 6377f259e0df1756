import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from support import FLOATS, Native, recorded

import jaxops

both_forms = pytest.mark.parametrize("approximate", [False, True])


def value_and_slope(approximate):
    def function(x, bias=None):
        return jax.jvp(lambda x: jaxops.gelu(x, approximate, bias=bias), [x], [jnp.ones_like(x)])

    return function


@pytest.mark.parametrize(("args", "expect"), recorded("paddle", "gelu"))
def test_paddle_cases(args, expect):
    y, pull_back = jax.vjp(lambda x: jaxops.gelu(x, args["approximate"]), args["x"])
    np.testing.assert_allclose(y, expect["out"], rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(
        pull_back(expect["cotangent"])[0], expect["grad"], rtol=1e-5, atol=5e-6
    )


@both_forms
def test_float32_error_bounds(approximate):
    small = np.geomspace(1e-37, 1e38, 50001)
    x = np.concatenate([np.linspace(-14, 8, 2**21 + 1), small, -small]).astype(np.float32)
    want, want_slope = oracles.gelu(x, approximate)
    normal = abs(want) >= np.finfo(np.float32).tiny
    for got, slope in Native(value_and_slope(approximate))(x):
        assert (abs(got - want) <= np.where(x >= -3, 2e-6, 1e-4) * abs(want))[normal].all()
        assert (abs(got[~normal]) <= 1.001 * np.finfo(np.float32).tiny).all()
        np.testing.assert_allclose(slope[x >= -3], want_slope[x >= -3], atol=1e-6)
        np.testing.assert_allclose(slope[x < -3], want_slope[x < -3], rtol=1e-4, atol=1e-36)


@both_forms
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_every_16_bit_value_is_within_one_unit(dtype, approximate):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    finite, info = np.isfinite(x.astype(np.float32)), jnp.finfo(dtype)
    want, want_slope = oracles.gelu(x[finite], approximate)
    unit = float(info.eps) * 2 ** np.floor(np.log2(np.maximum(abs(want), float(info.tiny))))
    for got, slope in Native(value_and_slope(approximate))(x):
        got, slope = got.astype(np.float64), slope.astype(np.float64)
        assert (abs(got[finite] - want) <= unit).all()
        np.testing.assert_allclose(slope[finite], want_slope, rtol=float(info.eps), atol=1e-4)
        assert np.isnan(got[np.isnan(x.astype(np.float32))]).all()


@both_forms
def test_float64(x64, approximate):
    x = np.linspace(-19, 9, 10001)
    want, want_slope = oracles.gelu(x, approximate)
    for got, slope in Native(value_and_slope(approximate))(x):
        np.testing.assert_allclose(got, want, rtol=1e-12)
        np.testing.assert_allclose(slope, want_slope, rtol=1e-12, atol=1e-15)


def check_limits(run, dtype):
    top = float(jnp.finfo(dtype).max)
    for got, slope in run(np.array([np.inf, -np.inf, top, -top, np.nan], dtype)):
        np.testing.assert_array_equal(np.float64(got), [np.inf, 0, top, 0, np.nan])
        np.testing.assert_array_equal(np.float64(slope), [1, 0, 1, 0, np.nan])


@both_forms
@pytest.mark.parametrize("dtype", FLOATS)
def test_limits(x64, dtype, approximate):
    check_limits(Native(value_and_slope(approximate)), dtype)


@both_forms
def test_limits_of_the_reference_and_of_the_second_derivative(plain_jax, approximate):
    check_limits(lambda x: [jax.device_get(value_and_slope(approximate)(x))], np.float32)
    curvature = jax.vmap(jax.grad(jax.grad(lambda x: jaxops.gelu(x, approximate))))
    np.testing.assert_array_equal(curvature(jnp.array([3e38, -3e38])), 0)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "shape",
    [
        (),
        (1,),
        (9, 1),
        (50, 3),
        (3, 5, 64),
        (7, 1001),
        (0, 4),
        (4, 0),
        (50001, 3),
        (150, 1001),
        (150, 1024),
    ],
)
def test_bias(rng, dtype, shape):
    x, bias = (np.asarray(rng.standard_normal(s)).astype(dtype) for s in (shape, shape[-1:]))
    want = oracles.gelu(x.astype(np.float32) + bias.astype(np.float32), False)
    for got in Native(value_and_slope(False))(x, bias):
        rtol = max(2 * float(jnp.finfo(dtype).eps), 1e-5)
        np.testing.assert_allclose(np.float64(got), want, rtol=rtol, atol=rtol / 50)


@pytest.mark.parametrize(
    "shape",
    [
        (3, 700, 2),
        (40, 3, 7),
        (900, 1, 3),
        (2, 5, 511),
        (3, 20001, 3),
        (3, 50001, 1),
        (9000, 9, 2),
        (9000, 3, 7),
    ],
)
def test_a_bias_for_each_mapped_call(rng, shape):
    x, bias = (rng.standard_normal(s, np.float32) for s in (shape, shape[::2]))
    for got in Native(jax.vmap(value_and_slope(False)))(x, bias):
        np.testing.assert_allclose(got, oracles.gelu(x + bias[:, None], False), 1e-5, 2e-7)


def test_integers_and_mixed_dtypes_promote():
    np.testing.assert_allclose(jaxops.gelu(1), oracles.gelu(np.float64(1), False)[0], rtol=2e-6)
    assert jaxops.gelu(jnp.ones(2, jnp.bfloat16), bias=jnp.ones(2)).dtype == np.float32


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ({"x": np.zeros(3, np.complex64)}, TypeError, "x must have.*complex64"),
        ({"bias": np.zeros(2)}, ValueError, r"bias must have shape \(3,\).*\(2,\)"),
        ({"approximate": "tanh"}, TypeError, "approximate must be True or False"),
    ],
)
def test_errors(args, error, message):
    with pytest.raises(error, match=message):
        jaxops.gelu(**{"x": np.zeros((2, 3))} | args)
