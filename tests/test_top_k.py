import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from support import FLOATS, Native, assert_same_bits, patterns, recorded

import jaxops

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]

# (rows, n, k) on both sides of each change of method.
EDGES = [
    (300, 4, 2),
    (300, 16, 5),
    (300, 17, 3),
    *[(1, 1, 1), (300, 8, 2), (70, 32, 5), (70, 33, 24), (9, 96, 25), (9, 97, 25), (9, 129, 24)],
    *[
        (600, 256, 8),
        (3, 1000, 1),
        (3, 777, 777),
        (2, 3072, 1024),
        (2, 3073, 1024),
        (2, 6001, 17),
        (300, 2003, 3),
    ],
    *[(3, 8191, 50), (2, 20011, 16), (2, 50257, 50), (1, 131072, 1), (2, 65537, 1024)],
    *[(2, 40001, 2048), (2, 40001, 2049), (2, 2048, 2048), (2, 2049, 1025), (3, 8192, 4096)],
    *[(9, 1024, 24), (9, 1025, 24), (5, 513, 7), (140, 8193, 4096), (1, 2**20 + 1, 3000)],
    *[(1, 140001, 70001), (3, 2**20 + 1, 20000), (1, 2**21 + 3, 9)],
]


def check(run, x, k, **options):
    want = oracles.top_k(x, k, **options)
    for got in run(x):
        np.testing.assert_array_equal(got[1], want[1], strict=True)
        assert_same_bits(got[0], want[0])


def native(k, **options):
    return Native(lambda x: jaxops.top_k(x, k, **options))


def any_bits(rng, shape, dtype):
    """Every kind of value: NaNs of both signs, zeros, infinities, subnormals and extremes."""
    size = np.dtype(dtype).itemsize
    x = rng.integers(0, 256, (*shape, size), np.uint8).view(dtype).reshape(shape)
    if jnp.issubdtype(dtype, jnp.floating):
        special = np.array([np.nan, -np.nan, 0.0, -0.0, np.inf, -np.inf]).astype(dtype)
    else:
        special = np.array([0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    return np.where(rng.random(shape) < 0.02, rng.choice(special, shape), x)


@pytest.mark.parametrize(("args", "expect"), recorded("paddle", "top_k"))
def test_paddle_cases(args, expect):
    values, indices = jaxops.top_k(**args)
    np.testing.assert_array_equal(values, expect["values"])
    np.testing.assert_array_equal(indices, expect["indices"])


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize(("rows", "n", "k"), EDGES)
def test_hard_rows_at_the_edges_of_each_method(rng, rows, n, k, dtype):
    run = native(k)
    for x in patterns(rng, (rows, n)).values():
        check(run, x.astype(dtype), k)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=lambda dtype: np.dtype(dtype).name)
def test_every_dtype_and_value(rng, x64, dtype, largest):
    for rows, n, k in [
        (5, 40, 40),
        (7, 300, 9),
        (3, 901, 30),
        (3, 30011, 200),
        (2, 20011, 7001),
        (3, 400009, 7001),
    ]:
        check(native(k, largest=largest), any_bits(rng, (rows, n), dtype), k, largest=largest)


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes(x64, seed):
    rng = np.random.default_rng(seed)
    n = int(2 ** rng.uniform(1, 17))
    k, rows = int(n ** rng.random()), int(2 ** rng.uniform(0, 17 - np.log2(n)))
    dtype, largest = (FLOATS + INTEGERS)[seed % 12], bool(rng.integers(2))
    check(native(k, largest=largest), any_bits(rng, (rows, n), dtype), k, largest=largest)


def test_equals_lax_top_k(rng):
    x = any_bits(rng, (4, 5000), np.float32)
    for got, want in zip(jaxops.top_k(x, 300), jax.lax.top_k(x, 300), strict=True):
        assert_same_bits(got, want)


@pytest.mark.parametrize("axis", [0, 1, 2, -2])
def test_any_axis(rng, axis):
    check(native(3, axis=axis), rng.standard_normal((5, 70, 4), np.float32), 3, axis=axis)


@pytest.mark.parametrize(("shape", "k"), [((0, 5), 2), ((3, 0), 0), ((3, 5), 0)])
def test_zero_sizes(shape, k):
    check(native(k), np.zeros(shape, np.float32), k)


@pytest.mark.parametrize("largest", [True, False])
def test_reference_on_every_value(rng, plain_jax, largest):
    for dtype in (np.float32, np.int8, np.uint32):
        x = any_bits(rng, (3, 500), dtype)
        check(lambda x: [jaxops.top_k(x, 400, largest=largest)], x, 400, largest=largest)


def test_gradient_goes_to_the_selected_elements():
    gradient = jax.grad(lambda x: jaxops.top_k(x, 2)[0] @ jnp.array([5.0, 7.0]))
    np.testing.assert_array_equal(gradient(jnp.array([1.0, 3, 0, 3, 3])), [0, 5, 0, 7, 0])


@pytest.mark.parametrize(
    ("x", "args", "error", "message"),
    [
        (np.zeros(4), {"k": 5}, ValueError, "k must be at most 4.*got 5"),
        (np.zeros(4), {"k": -1}, ValueError, "k must be at least 0, got -1"),
        (np.zeros(4), {"k": 1.0}, TypeError, "k must be a static integer, got 1.0"),
        (np.zeros(4), {"k": 1, "axis": 1}, ValueError, r"axis must.*\(4,\), got 1"),
        (np.zeros(4), {"k": 1, "largest": "no"}, TypeError, "largest must be True or False"),
        (1.0, {"k": 1}, ValueError, r"axis must be an axis of x, of shape \(\)"),
        (np.zeros(4, np.complex64), {"k": 1}, TypeError, "x must have.*got complex64"),
        ("text", {"k": 1}, TypeError, "x must be an array, got str"),
    ],
)
def test_errors(x, args, error, message):
    with pytest.raises(error, match=message):
        jaxops.top_k(x, **args)


def test_axis_too_long_for_int32():
    with pytest.raises(ValueError, match=r"length of x along axis 0.*int32.*2147483648"):
        jax.eval_shape(lambda x: jaxops.top_k(x, 1), jax.ShapeDtypeStruct((2**31,), np.int8))
