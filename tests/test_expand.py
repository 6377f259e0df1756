import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import FLOATS, Native, assert_same_bits, recorded

import jaxops

SHAPES = [
    *[((), ()), ((), (3,)), ((5,), (2, 3)), ((2, 3, 4), (5,)), ((3, 2), (1, 1))],
    *[((6, 87, 1), (4, 1, 87)), ((10, 333), (7, 3)), ((900, 1), (1, 2)), ((70, 2), (1, 9))],
    *[((5, 64), (700, 1)), ((1,), (300001,)), ((3,), (50001,)), ((2, 1), (3, 40001))],
    *[((3, 725, 2), (5, 28, 2)), ((5, 3, 3), (9, 1001, 3)), ((300001, 1), (2, 3))],
    *[((40, 7), (1100, 1)), ((3, 100), (2, 500)), ((17,), (30001,))],
    *[((2, 3, 2, 8), (2, 3, 2, 2)), ((3, 2, 3, 2, 3), (2, 2, 2, 2, 70)), ((70001,), (130,))],
    *[((2, 3, 1), (2430, 3, 2)), ((3, 2, 2, 3), (2, 700, 5, 3))],
    *[((3001, 2, 3, 2), (1, 2, 2, 3)), ((401, 2, 2, 2, 3), (2, 3, 2, 2, 2))],
    *[((40001,), (3,)), ((2,) * 7, (2,) * 7), ((0, 3), (2, 2)), ((2, 3), (0, 2)), ((2, 3), (2, 0))],
]


def pull_back(x, cotangent, times):
    return jax.vjp(lambda x: jaxops.expand(x, times), x)[1](cotangent)[0]


def check(rng, shape, times, dtype):
    x = rng.integers(0, 100, shape).astype(dtype)
    tiled = np.tile(x, times)
    for got in Native(lambda x: jaxops.expand(x, times))(x):
        assert_same_bits(got, tiled)
    if not jnp.issubdtype(dtype, jnp.inexact):
        return
    # Small integers sum exactly in float32, but not in 16 bits.
    cotangent = (rng.integers(-3, 5, tiled.shape) * (1 + 2j if x.dtype.kind == "c" else 1)).astype(
        dtype
    )
    sources = np.tile(np.arange(x.size).reshape(shape), times)
    want = np.zeros(x.size, np.complex128 if x.dtype.kind == "c" else np.float64)
    np.add.at(want, sources, cotangent.astype(want.dtype))
    for got in Native(lambda x, c: pull_back(x, c, times))(x, cotangent):
        assert_same_bits(got, want.reshape(shape).astype(dtype))


@pytest.mark.parametrize(("args", "expect"), recorded("paddle", "expand"))
def test_paddle_cases(args, expect):
    np.testing.assert_array_equal(jaxops.expand(**args), expect["out"], strict=True)
    np.testing.assert_allclose(
        pull_back(args["x"], expect["cotangent"], args["times"]), expect["grad"], atol=2e-6
    )


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8])
@pytest.mark.parametrize(("shape", "times"), SHAPES)
def test_shapes(rng, shape, times, dtype):
    check(rng, shape, times, dtype)


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes(x64, seed):
    rng = np.random.default_rng(seed)
    rank = rng.integers(1, 4)
    shape, times = (
        tuple(rng.choice([1, 1, 2, 3, 8, 37 if rank < 3 else 5], rank).tolist()) for _ in "st"
    )
    check(rng, shape, times, [*FLOATS, np.complex64, np.complex128, np.bool_, np.int64][seed % 8])


@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 17, 33, 49, 100, 127, 129])
def test_many_short_rows(rng, width):
    for middle, times in [
        (1, (1, 1, 2)),
        (1, (1, 1, 3)),
        (1, (2, 1, 5)),
        (1, (1, 1, 19)),
        (2, (2, 3, 2)),
    ]:
        check(rng, (30000 // width, middle, width), times, np.int8)


@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 7, 16, 23, 64, 65])
def test_gradient_of_many_short_rows(rng, width):
    dtype = [np.float16, np.float32, jnp.bfloat16][width % 3]
    for times in [(1, 2), (3, 3), (1, 4), (2, 31), (1, 255), (0, 2)]:
        check(rng, (max(9000 // (width * times[1]), 40), width), times, dtype)


def test_an_integer_count_keys_and_packed_dtypes():
    assert jaxops.expand(jnp.array([1, -2], jnp.int4), 2).tolist() == [1, -2, 1, -2]
    keys = jax.random.split(jax.random.key(0))
    assert (jaxops.expand(keys, (2, 2)) == jnp.stack([jnp.concatenate([keys, keys])] * 2)).all()


@pytest.mark.parametrize(
    ("times", "error", "message"),
    [
        ((2, -1), ValueError, "times must be at least 0, got -1"),
        (1.5, TypeError, "times must be a static integer"),
    ],
)
def test_errors(times, error, message):
    with pytest.raises(error, match=message):
        jaxops.expand(np.zeros(3), times)
