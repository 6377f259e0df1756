import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from support import FLOATS, Native, assert_same_bits, recorded

import jaxops

INT32_MAX = 2**31 - 1


def both_ways(x, cotangent, repeats, offsets):
    def function(x):
        return jaxops.sequence_expand(x, repeats, offsets, total_rows=len(cotangent))

    out, pull_back = jax.vjp(function, x)
    return out, pull_back(cotangent)[0]


def make_arrays(rng, rows, row_shape, total, dtype):
    """Small integers, which sum exactly in float32 but not in 16 bits."""
    return [rng.integers(-3, 5, (n, *row_shape)).astype(dtype) for n in (rows, total)]


def expected(x, cotangent, repeats, offsets):
    sources = oracles.expanded_rows(len(x), repeats, offsets, len(cotangent))
    sums = oracles.scatter_add(cotangent, sources, 0, len(x))
    return oracles.gather(x, sources, 0, 0), sums.astype(x.dtype)


def check(run, *args):
    for got in run(*args):
        jax.tree.map(assert_same_bits, got, expected(*args))


def make_counts(rng, sequences, kind, has_offsets):
    repeats, lengths = rng.integers(0, 5, sequences), rng.integers(0, 4, sequences)
    if kind == "skewed" and sequences:
        repeats *= rng.random(sequences) < 0.01
        heavy = rng.integers(sequences, size=3)
        repeats[heavy], lengths[heavy] = [70, 2, 9000], [5, 3000, 3]
    offsets = np.cumsum([1, *lengths]).astype(np.int32) if has_offsets else None
    rows = int(offsets[-1]) + 2 if has_offsets else sequences
    return (
        rows,
        repeats.astype(np.int32),
        offsets,
        int((repeats * (lengths if has_offsets else 1)).sum()),
    )


@pytest.mark.parametrize(("args", "expect"), recorded("paddle", "sequence_expand"))
def test_paddle_cases(args, expect):
    np.testing.assert_array_equal(jaxops.sequence_expand(**args), expect["out"], strict=True)
    _, gradient = both_ways(args["x"], expect["cotangent"], args["repeats"], args.get("offsets"))
    np.testing.assert_allclose(gradient, expect["grad"], atol=1e-6)
    if "offsets" in expect:
        got = jaxops.expanded_offsets(args["repeats"], args["offsets"])
        np.testing.assert_array_equal(got, expect["offsets"], strict=True)


@pytest.mark.parametrize("has_offsets", [False, True])
@pytest.mark.parametrize("kind", ["even", "skewed"])
@pytest.mark.parametrize(
    ("sequences", "row_shape"),
    [
        (0, (2,)),
        (1, ()),
        (9, (0,)),
        (40, (3, 7)),
        (127, (8,)),
        (128, ()),
        (4095, (3,)),
        (4096, ()),
        (140000, ()),
    ],
)
def test_against_a_plain_loop(rng, sequences, row_shape, kind, has_offsets):
    rows, repeats, offsets, total = make_counts(rng, sequences, kind, has_offsets)
    run = Native(both_ways)
    for size, dtype in [(total + 5, np.float32), (total * 2 // 3, jnp.bfloat16)]:
        check(run, *make_arrays(rng, rows, row_shape, size, dtype), repeats, offsets)


@pytest.mark.parametrize("dtype", [*FLOATS, np.complex64])
@pytest.mark.parametrize("count_dtype", [np.uint8, np.int64])
def test_dtypes(rng, x64, dtype, count_dtype):
    rows, repeats, offsets, total = make_counts(rng, 50, "even", True)
    counts = repeats.astype(count_dtype), offsets.astype(count_dtype)
    check(Native(both_ways), *make_arrays(rng, rows, (68,), total, dtype), *counts)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint16])
@pytest.mark.parametrize("width", [1, 5, 100])
def test_dtypes_without_a_gradient(rng, dtype, width):
    x, repeats = rng.integers(0, 3, (300, width)).astype(dtype), rng.integers(0, 12, 300)
    assert_same_bits(jaxops.sequence_expand(x, repeats), np.repeat(x, repeats, axis=0))


@pytest.mark.parametrize("decrease", [0, 126, 127, 128, 4095, 4096, 4299])
def test_offsets_that_decrease_at_the_edge_of_a_tile(rng, decrease):
    rows, repeats, offsets, total = make_counts(rng, 4300, "even", True)
    offsets[decrease + 1] = offsets[decrease] - 1
    check(Native(both_ways), *make_arrays(rng, rows, (), total, np.float32), repeats, offsets)


@pytest.mark.parametrize("seed", range(8))
def test_counts_of_every_magnitude(seed):
    rng = np.random.default_rng(seed)
    repeats, lengths = (np.int32(most ** rng.random(400) ** 4) - 1 for most in (6000, 12))
    offsets = np.cumsum([0, *lengths], dtype=np.int32) if seed % 2 else None
    rows, total = (offsets[-1], repeats @ lengths) if seed % 2 else (400, repeats.sum())
    row, dtype = [(), (2,), (8,), (7,)][seed // 2], [np.float32, np.float16][seed % 3 == 0]
    check(Native(both_ways), *make_arrays(rng, rows, row, total - 9, dtype), repeats, offsets)


def test_a_few_rows_among_very_many_empty_sequences(rng):
    repeats = np.zeros(200001, np.int32)
    repeats[rng.integers(len(repeats), size=40)] = 3
    check(Native(both_ways), *make_arrays(rng, len(repeats), (), 130, np.float32), repeats, None)


def test_one_row_repeated_a_million_times(rng):
    repeats = np.int32([3, 0, 2**20 + 77, 1])
    check(Native(both_ways), *make_arrays(rng, 4, (), 2**20 + 90, np.float32), repeats, None)


def bad_counts(rng, sequences, has_offsets, dtype):
    _, repeats, offsets, _ = make_counts(rng, sequences, "even", has_offsets)
    limits = np.iinfo(dtype)
    counts = [x if x is None else x.astype(dtype) for x in (repeats, offsets)]
    for array in counts[: 1 + has_offsets]:
        array[rng.integers(len(array), size=2)] = rng.choice(
            [-1, limits.min, limits.max, limits.max // 2 + 1], 2
        )
    return counts


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("has_offsets", [False, True])
@pytest.mark.parametrize("sequences", [12, 7000])
def test_bad_traced_counts_have_defined_results(rng, x64, sequences, has_offsets, dtype):
    run = Native(both_ways)
    arrays = make_arrays(
        rng, 2 * sequences if has_offsets else sequences, (2,), 3 * sequences, np.float32
    )
    for _ in range(8):
        check(run, *arrays, *bad_counts(rng, sequences, has_offsets, dtype))


@pytest.mark.parametrize("has_offsets", [False, True])
def test_reference_on_bad_counts(rng, plain_jax, has_offsets):
    run, arrays = (
        jax.jit(both_ways),
        make_arrays(rng, 20 if has_offsets else 12, (2,), 30, np.float32),
    )
    for _ in range(20):
        check(lambda *args: [run(*args)], *arrays, *bad_counts(rng, 12, has_offsets, np.int32))


@pytest.mark.parametrize("has_offsets", [False, True])
@pytest.mark.parametrize("sequences", [5, 3000, 9000])
def test_vmap_with_different_counts(rng, sequences, has_offsets):
    rows, total = (2 * sequences if has_offsets else sequences), 2 * sequences + 5000
    items = [
        (
            *make_arrays(rng, rows, (3,), total, np.float32),
            *make_counts(rng, sequences, kind, has_offsets)[1:3],
        )
        for kind in ("even", "skewed", "even", "skewed")
    ]
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *items)
    want = jax.tree.map(lambda *xs: np.stack(xs), *(expected(*item) for item in items))
    for got in Native(jax.vmap(both_ways))(*stacked):
        jax.tree.map(assert_same_bits, got, want)


@pytest.mark.parametrize("sequences", [0, 6, 700, 5000])
def test_expanded_offsets(rng, sequences):
    _, repeats, offsets, _ = make_counts(rng, sequences, "even", True)
    want = np.cumsum([0, *np.repeat(np.diff(offsets), repeats), 0, 0])
    run = Native(lambda r, o: jaxops.expanded_offsets(r, o, total_sequences=len(want) - 1))
    for got in run(repeats, offsets):
        np.testing.assert_array_equal(got, want)


def test_traced_offsets_stop_at_the_int32_limit():
    traced = jax.jit(lambda r, o: jaxops.expanded_offsets(r, o, total_sequences=4))
    assert traced(np.array([9]), np.array([0, 2**30])).tolist() == [0, 2**30, *[INT32_MAX] * 3]
    with pytest.raises(ValueError, match="total of the expanded lengths must be at most"):
        jaxops.expanded_offsets([9], [0, 2**30])


def test_concrete_counts_need_no_total_under_jit():
    assert jax.jit(lambda x: jaxops.sequence_expand(x, [2, 1], [0, 2, 3]))(
        jnp.arange(3)
    ).tolist() == [0, 1, 0, 1, 2]
    with pytest.raises(ValueError, match="total_rows must be given when the counts are traced"):
        jax.jit(jaxops.sequence_expand)(jnp.arange(2), jnp.arange(2))


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ({"x": 1.0}, ValueError, "x must have an axis of rows"),
        ({"repeats": [1, -2, 1]}, ValueError, "repeats must not be negative, got -2"),
        ({"repeats": np.int32([1, 0, -2])}, ValueError, "repeats must not be negative, got -2"),
        ({"offsets": np.int32([-1, 0, 1, 3])}, ValueError, "offsets must not be negative, got -1"),
        ({"repeats": [1, 1]}, ValueError, r"repeats must have shape \(3,\)"),
        ({"repeats": [1, 1, 2**32]}, ValueError, "each of repeats must be at most"),
        ({"repeats": np.ones(3)}, TypeError, "repeats must have an integer dtype"),
        ({"repeats": 2}, ValueError, "repeats must be a vector"),
        ({"total_rows": 5}, ValueError, "total_rows must be at least 6"),
        ({"offsets": [0, 1, 3]}, ValueError, r"offsets must have shape \(4,\)"),
        ({"offsets": [0, 2, 1, 3]}, ValueError, "offsets must not decrease, got 2 and then 1"),
        ({"offsets": [0, 1, 2, 4]}, ValueError, "offsets must lie within the 3 rows of x"),
    ],
)
def test_errors(args, error, message):
    with pytest.raises(error, match=message):
        jaxops.sequence_expand(**{"x": np.zeros(3), "repeats": [1, 2, 3]} | args)
