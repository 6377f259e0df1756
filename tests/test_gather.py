import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from support import FLOATS, Native, assert_same_bits, recorded

import jaxops

FILLS = {
    **dict.fromkeys([*FLOATS, jnp.float8_e4m3fn, np.complex64, np.complex128], np.nan),
    **{np.bool_: True, np.int8: -128, np.uint16: 65535, np.int32: -(2**31), np.uint64: 2**64 - 1},
}


def indices_around(rng, n, shape):
    return rng.integers(-n - 2, n + 2, shape).astype(np.int32)


def pull_back(x, indices, cotangent, axis):
    return jax.vjp(lambda x: jaxops.gather(x, indices, axis), x)[1](cotangent)[0]


@pytest.mark.parametrize(("args", "expect"), recorded("paddle", "gather"))
def test_paddle_cases(args, expect):
    np.testing.assert_array_equal(jaxops.gather(**args), expect["out"], strict=True)
    gradient = pull_back(args["x"], args["indices"], expect["cotangent"], args["axis"])
    np.testing.assert_allclose(gradient, expect["grad"], atol=1e-6)


@pytest.mark.parametrize("dtype", FILLS, ids=lambda dtype: np.dtype(dtype).name)
@pytest.mark.parametrize("width", [1, 3, 16, 67, 1002])
def test_dtypes_and_row_widths(rng, x64, dtype, width):
    x = rng.integers(0, 100, (3, 11, width)).astype(dtype)
    indices = indices_around(rng, 11, (5, 7))
    for got in Native(lambda x, i: jaxops.gather(x, i, 1))(x, indices):
        assert_same_bits(got, oracles.gather(x, indices, 1, FILLS[dtype]))


@pytest.mark.parametrize(
    ("shape", "index_shape", "axis"),
    [
        *[((4, 3, 5), (8,), axis) for axis in (0, 1, 2, -1)],
        *[((6,), (), 0), ((5, 40001), (9,), 0), ((3000, 64), (5000,), 0)],
        *[((50, 7), (40001,), 0), ((9, 50), (40001,), 1), ((9, 1024), (1100,), 0)],
        *[((2, 0, 3), (4,), 0), ((2, 0, 3), (4,), 1), ((2, 3), (0,), 0), ((0, 3), (0, 2), 0)],
    ],
)
def test_shapes_and_axes(rng, shape, index_shape, axis):
    x, indices = (
        rng.standard_normal(shape, np.float32),
        indices_around(rng, shape[axis], index_shape),
    )
    for got in Native(lambda x, i: jaxops.gather(x, i, axis))(x, indices):
        assert_same_bits(got, oracles.gather(x, indices, axis % len(shape), np.nan))


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32])
@pytest.mark.parametrize("width", [1, 3, 7, 15, 67])
def test_vectors_that_span_rows(rng, dtype, width):
    x = rng.integers(0, 100, (50, width)).astype(dtype)
    indices = indices_around(rng, 50, 300001 // width)
    for got in Native(jaxops.gather)(x, indices):
        assert_same_bits(got, oracles.gather(x, indices, 0, FILLS[dtype]))


@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
def test_each_way_of_copying_a_row(rng, x64, index_dtype):
    for width in [2, 3, 5, 7, 9, 15, 17, 31, 33, 48, 49, 63, 64, 65, 1023, 1024]:
        x = rng.integers(0, 100, (13, width), np.int8)
        indices = indices_around(rng, 13, 40).astype(index_dtype)
        for got in Native(jaxops.gather)(x, indices):
            assert_same_bits(got, oracles.gather(x, indices, 0, FILLS[np.int8]))


@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
def test_one_odd_index_among_plain_ones(rng, x64, index_dtype):
    x, run = rng.standard_normal((3, 50), np.float32), Native(lambda x, i: jaxops.gather(x, i, 1))
    limits = np.iinfo(index_dtype)
    for place in [0, 31, 32, 95, 99]:
        for odd in [49, 50, -1, -51, limits.max, limits.min]:
            indices = rng.integers(0, 50, 100, index_dtype)
            indices[place] = odd
            for got in run(x, indices):
                assert_same_bits(got, oracles.gather(x, indices, 1, np.nan))


@pytest.mark.parametrize(
    ("row", "picks"),
    [((), 50), ((3,), 50), ((5,), 50), ((9,), 50), ((), 1), ((), 2), ((5,), 3), ((2,), 4)],
)
def test_many_tables_that_share_their_indices(rng, row, picks):
    x = rng.standard_normal((3, 700, 9, *row), np.float32)
    indices = rng.integers(-9, 9, (3, picks), np.int32)
    indices[1, picks // 2] = 9
    want = [oracles.gather(*item, 1, np.nan) for item in zip(x, indices, strict=True)]
    for got in Native(jax.vmap(lambda x, i: jaxops.gather(x, i, 1)))(x, indices):
        assert_same_bits(got, np.stack(want))


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint32, np.int64, np.uint64])
def test_extreme_indices_of_each_dtype(dtype, wide):
    with jax.enable_x64(wide or np.dtype(dtype).itemsize == 8):
        indices = np.array([2, np.iinfo(dtype).max, np.iinfo(dtype).min or 9], dtype)
        np.testing.assert_array_equal(jaxops.gather(jnp.arange(5.0), indices), [2, np.nan, np.nan])


def test_scalars_flattening_keys_and_packed_dtypes():
    assert jaxops.gather(np.arange(6).reshape(2, 3), 4, axis=None) == 4
    keys, picks = jax.random.split(jax.random.key(0), 3), np.array([2, 0, 2])
    assert (jaxops.gather(keys, picks) == keys[picks]).all()
    assert jaxops.gather(jnp.array([1, -2, 3], jnp.int4), picks).tolist() == [3, 1, 3]


@pytest.mark.parametrize("dtype", [*FLOATS, np.complex64])
@pytest.mark.parametrize(
    ("shape", "picks", "axis"),
    [
        *[((7, 3), 32, 0), ((7, 8), 33, 0), ((2, 300, 16), 2000, 1), ((3, 70000), 9000, 1)],
        *[
            ((40, 2000), 50, 0),
            ((256,), 300, 0),
            ((700,), 70000, 0),
            ((90, 9), 70000, 0),
            ((2, 5000, 3), 3000, 1),
            ((5, 2), 0, 0),
            ((0, 2), 3, 0),
        ],
    ],
)
def test_gradient_adds_repeated_indices(rng, x64, dtype, shape, picks, axis):
    # Half the picks name one row, and the sums are exact in float32 but not in 16 bits.
    indices = np.where(rng.random(picks) < 0.5, 1, indices_around(rng, shape[axis], picks))
    picked = (*shape[:axis], picks, *shape[axis + 1 :])
    cotangent = (rng.integers(0, 9, picked) * (1 + 2j if dtype == np.complex64 else 1)).astype(
        dtype
    )
    with np.errstate(over="ignore"):  # The largest sums are infinite in float16.
        want = oracles.scatter_add(cotangent, indices, axis, shape[axis]).astype(dtype)
    run = Native(lambda x, i, c: pull_back(x, i, c, axis))
    for got in run(np.zeros(shape, dtype), indices, cotangent):
        assert_same_bits(got, want)


@pytest.mark.parametrize("seed", range(16))
def test_gradient_of_random_small_shapes(x64, seed):
    rng = np.random.default_rng(seed)
    picks, n = 33 + int(16352 ** rng.random()), int(20000 ** rng.random())
    outer, width = 1 + seed % 3, int((2**18 // max(picks, n)) ** rng.random())
    indices = indices_around(rng, n, picks).astype([np.int32, np.int64][seed % 2])
    cotangent = rng.integers(-8, 9, (outer, picks, width)).astype(np.float32)
    run = Native(lambda i, c: pull_back(jnp.zeros((outer, n, width), np.float32), i, c, 1))
    for got in run(indices, cotangent):
        np.testing.assert_array_equal(got, oracles.scatter_add(cotangent, indices, 1, n))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("width", [1, 3, 9])
def test_gradient_of_many_tables_that_share_their_indices(rng, dtype, width):
    indices = indices_around(rng, 4, (3, 5))
    cotangent = rng.integers(-8, 9, (3, 5001, 5, width)).astype(dtype)
    want = [oracles.scatter_add(*item, 1, 4) for item in zip(cotangent, indices, strict=True)]
    run = Native(jax.vmap(lambda i, c: pull_back(jnp.zeros((5001, 4, width), dtype), i, c, 1)))
    for got in run(indices, cotangent):
        np.testing.assert_array_equal(got, np.stack(want))


@pytest.mark.parametrize("picks", [20, 500, 2000, 70000])
def test_gradient_under_vmap(rng, picks):
    indices = np.minimum(indices_around(rng, 300, (3, picks)), [[400], [5], [-301]])
    cotangent = rng.integers(0, 9, (3, picks, 2)).astype(np.float32)
    want = [oracles.scatter_add(*item, 0, 300) for item in zip(cotangent, indices, strict=True)]
    run = Native(jax.vmap(lambda i, c: pull_back(jnp.zeros((300, 2)), i, c, 0)))
    for got in run(indices, cotangent):
        np.testing.assert_array_equal(got, np.stack(want))


@pytest.mark.parametrize("width", [1, 3, 16])
def test_gradient_is_accurate_in_rows_of_any_size(rng, width):
    indices = np.minimum(rng.integers(0, 1100, 9000), 999)
    sizes = np.geomspace(1e-30, 1e33, 1000)[indices] * 10 ** rng.uniform(-6, 0, 9000)
    cotangent = (sizes[:, None] * rng.standard_normal((9000, width))).astype(np.float32)
    want, scale = (oracles.scatter_add(c, indices, 0, 1000) for c in (cotangent, abs(cotangent)))
    run = Native(lambda i, c: pull_back(jnp.zeros((1000, width)), i, c, 0))
    for got in run(indices, cotangent):
        assert (abs(got - want) <= 1e-6 * scale + np.finfo(np.float32).tiny).all()


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("width", [1, 16])
def test_gradient_keeps_non_finite_terms_to_their_rows(dtype, width):
    inf, nan, huge = np.inf, np.nan, 2.0**127
    firsts = [[inf, 1], [-inf, -inf], [inf, -inf], [nan, 1], [inf, nan], [huge, huge], [huge, 0]]
    terms = np.pad(firsts, [(0, 1), (0, 78)], constant_values=0.25)
    cotangent = terms.reshape(-1, 1).repeat(width, 1).astype(dtype)
    run = Native(lambda i, c: pull_back(jnp.zeros((8, width), dtype), i, c, 0))
    for got in run(np.arange(8).repeat(80), cotangent):
        np.testing.assert_array_equal(
            np.float32(got[:, -1]), [inf, -inf, nan, nan, nan, inf, huge, 20]
        )


@pytest.mark.parametrize("width", [1, 16])
def test_gradient_has_the_same_bits_on_every_run(rng, width):
    x, cotangent = np.zeros((5, width), np.float32), rng.random((9000, width), np.float32)
    args = x, rng.integers(0, 5, 9000), cotangent
    runs = [np.asarray(pull_back(*args, 0)).tobytes() for _ in range(5)]
    assert len(set(runs)) == 1


def test_an_index_out_of_range_has_zero_tangent():
    _, tangent = jax.jvp(lambda x: jaxops.gather(x, np.array([1, 9])), [jnp.ones(3)], [jnp.ones(3)])
    np.testing.assert_array_equal(tangent, [1, 0])


def test_vmap_does_not_copy_a_shared_table():
    lowered = jax.jit(jax.vmap(jaxops.gather, (None, 0))).lower(
        np.zeros((9, 4)), np.zeros((5, 2), int)
    )
    assert "broadcast" not in lowered.as_text()


def test_reference_fills_and_drops(rng, plain_jax):
    x, indices = rng.standard_normal((3, 4, 2), np.float32), indices_around(rng, 4, 30)
    np.testing.assert_array_equal(
        jaxops.gather(x, indices, 1), oracles.gather(x, indices, 1, np.nan)
    )
    ones = np.ones((3, 30, 2), np.float32)
    np.testing.assert_array_equal(
        pull_back(x, indices, ones, 1), oracles.scatter_add(ones, indices, 1, 4)
    )


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ({"indices": np.zeros(2)}, TypeError, "indices must have an integer dtype, got float32"),
        ({"indices": np.zeros(2, bool)}, TypeError, "indices must have an integer dtype"),
        ({"axis": 2}, ValueError, r"axis must be an axis of x, of shape \(3, 2\), got 2"),
        ({"axis": 0.0}, TypeError, "axis must be a static integer"),
        ({"x": None}, TypeError, "x must be an array, got NoneType"),
    ],
)
def test_errors(args, error, message):
    with pytest.raises(error, match=message):
        jaxops.gather(**{"x": np.zeros((3, 2)), "indices": np.zeros(2, int)} | args)
