import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from support import FLOATS, Native, kernel_calls, recorded

import jaxops

OPS = ["softmax", "log_softmax", "softmin"]
# (shape, axis), through every kernel and every way of splitting a row.
SHAPES = [
    *[((300, n), 1) for n in (1, 2, 3, 8, 31, 32, 33, 63, 127, 128, 129, 257)],
    *[((4099, n), 1) for n in (1, 2, 3, 4, 5, 6, 7, 16, 256)],
    *[((2, 9001, 32), 1), ((3, 600, 40), 1)],
    *[((5, n), 1) for n in (1000, 1025, 4096, 9001, 50257)],
    *[((280, 4099), 1), ((140, 20011), 1), ((2, 2**20 + 1), 1)],
    *[((1, 425001), 1), ((1, 875001), 1)],
    *[((3, 5, 2), 1), ((7, 100, 3), 1), ((2, 700, 37), 1), ((80, 300, 64), 1), ((9001, 5), 0)],
    *[((70001, 9), 1), ((20001, 31), 1), ((4001, 197), 1), ((1201, 512), 1), ((140001, 4), 1)],
    *[((8, 3001), 0), ((21, 40001), 0), ((300001, 2), 0), ((2, 8200, 33), 1)],
    *[((4, 151936), 1), ((57, 14098), 1), ((1027, 1466), 1), ((1, 300001), 1), ((5000, 140), 1)],
    *[((20001, 130), 0), ((3, 9001, 70), 1)],
]


def tolerances(dtype):
    eps = float(jnp.finfo(dtype).eps)
    return {
        "rtol": eps if np.dtype(dtype).itemsize == 2 else 64 * eps,
        "atol": float(jnp.finfo(dtype).tiny),
    }


def check(op, x, axis=-1, dtype=None, **options):
    """The value against float64, and both derivatives against float64 from the rounded value."""
    rng = np.random.default_rng(1)
    dx, dy = (rng.standard_normal(x.shape).astype(t) for t in (x.dtype, dtype or x.dtype))

    def everything(x, dx, dy, options):
        def function(x):
            return getattr(jaxops, op)(x, axis, dtype=dtype, **options)

        y, pull_back = jax.vjp(function, x)
        return y, jax.jvp(function, [x], [dx])[1], pull_back(dy)[0]

    kept = oracles.softmax_mask(x.shape, axis, options.get("length"), options.get("where"))
    scale = (-1 if op == "softmin" else 1) / np.float64(options.get("temperature", 1))
    x, dx, dy = (np.where(kept, a, np.nan).astype(a.dtype) for a in (x, dx, dy))
    log = oracles.masked_log_softmax(x.astype(np.float64) * scale, axis, kept)
    for y, tangent, gradient in Native(everything)(x, dx, dy, options):
        assert (y.dtype, tangent.dtype, gradient.dtype) == (dy.dtype, dy.dtype, x.dtype)
        coarsest = min(x.dtype, y.dtype, key=lambda t: jnp.finfo(t).nmant)
        close = tolerances(
            y.dtype if x.dtype == np.float64 or y.dtype != np.float64 else np.float64
        )
        y = y.astype(np.float64)
        if op == "log_softmax":
            np.testing.assert_allclose(y, log, rtol=close["rtol"], atol=close["rtol"])
        else:
            np.testing.assert_allclose(y, np.exp(log), **close)
        for got, given, transposed in [(tangent, dx, False), (gradient, dy, True)]:
            want, size = oracles.softmax_tangent(
                y, given, axis, kept, op == "log_softmax", transposed
            )
            bound = tolerances(coarsest)
            error = abs(got.astype(np.float64) - scale * want)
            assert (error <= 2 * bound["rtol"] * abs(scale) * size + bound["atol"]).all()
            assert not got[~kept].any()


@pytest.mark.parametrize(
    ("op", "args", "expect"), [(op, *case) for op in OPS for case in recorded("mxnet", op)]
)
def test_mxnet_cases(op, args, expect):
    options = {name: value for name, value in args.items() if name != "x"}
    y, pull_back = jax.vjp(lambda x: getattr(jaxops, op)(x, **options), args["x"])
    np.testing.assert_allclose(y, expect["out"], rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(
        pull_back(expect["cotangent"])[0], expect["grad"], rtol=1e-4, atol=2e-6
    )


@pytest.mark.parametrize(("shape", "axis"), SHAPES)
@pytest.mark.parametrize("masked", [False, True])
def test_row_lengths_and_axes(rng, shape, axis, masked):
    pick = SHAPES.index((shape, axis))
    options = {}
    if masked:
        length = rng.integers(-1, shape[axis] + 3, np.delete(shape, axis))
        length.flat[:2] = 0, shape[axis]
        options = {"length": length, "temperature": np.float32(0.7)}
        if pick % 2:
            options["where"] = rng.random(shape) < 0.7
    for dtype in (np.float32, jnp.bfloat16):
        check(OPS[pick % 3], (2 * rng.standard_normal(shape)).astype(dtype), axis, **options)


@pytest.mark.parametrize("n", [4, 5, 9, 17, 24, 25, 48, 49, 65, 96, 97, 192, 193, 256])
@pytest.mark.parametrize("result", [np.float32, np.float16])
def test_many_short_rows_with_lengths(rng, n, result):
    # Rows that change their dtype take other kernels.
    rows = 600000 // n + 3
    x = rng.standard_normal((rows, n), np.float32)
    check(OPS[n % 3], x, dtype=result, length=rng.integers(-1, n + 2, rows))


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize("op", OPS[:2])
def test_very_many_tiny_rows_with_lengths(rng, op, n):
    rows = 2200000 // n + 3
    x = rng.standard_normal((rows, n)).astype([np.float32, np.float16][(n + OPS.index(op)) % 2])
    check(op, x, length=rng.integers(-1, n + 2, rows))


@pytest.mark.parametrize("result", FLOATS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_pair_of_dtypes(rng, x64, dtype, result):
    for op, shape, axis in [
        ("softmax", (5, 777), 1),
        ("log_softmax", (70, 9), 1),
        ("log_softmax", (300, 63), 1),
        ("softmin", (9, 70), 0),
        ("softmax", (70, 3), 1),
        ("softmax", (3, 1500), 1),
        ("softmax", (200, 9), 0),
    ]:
        x = (2 * rng.standard_normal(shape)).astype(dtype)
        check(op, x, axis, result, where=rng.random(shape) < 0.8, temperature=np.float32(1.5))


@pytest.mark.parametrize("seed", range(12))
def test_masks_that_broadcast(seed):
    rng = np.random.default_rng(seed)
    shape, axis = (3, 2, 40, [5, 64, 333][seed % 3]), int(rng.choice([3, 3, 2, 0]))
    where_shape = np.where(rng.random(4) < 0.5, shape, 1)[rng.integers(3) :]
    length_shape = np.where(rng.random(3) < 0.5, np.delete(shape, axis), 1)[rng.integers(3) :]
    masks = {
        "where": rng.random(where_shape) < 0.8,
        "length": rng.integers(0, shape[axis] + 1, length_shape),
    }
    check(OPS[seed % 2], rng.standard_normal(shape, np.float32), axis, **masks)


@pytest.mark.parametrize(
    ("shape", "axis"), [((50, 5), 1), ((3, 70), 1), ((9, 5), 0), ((700, 3), 0)]
)
def test_a_temperature_for_each_mapped_call(rng, shape, axis):
    x, temperatures = rng.standard_normal((3, *shape), np.float32), np.float32([0.5, 1, 3])
    scaled = x.astype(np.float64) / temperatures[:, None, None]
    want = np.exp(oracles.masked_log_softmax(scaled, axis + 1, np.ones(x.shape, bool)))
    mapped = jax.vmap(lambda x, t: jaxops.softmax(x, axis, temperature=t))
    for got in Native(mapped)(x, temperatures):
        np.testing.assert_allclose(got, want, **tolerances(np.float32))


def test_a_mask_too_intricate_for_the_kernel(rng):
    x, where = rng.standard_normal((2,) * 8, np.float32), rng.random((2, 1) * 4) < 0.8
    np.testing.assert_allclose(
        jaxops.softmax(x, where=where), jax.nn.softmax(x, where=where), rtol=1e-5
    )


def test_a_broadcast_mask_is_not_expanded():
    masked = jax.vmap(lambda x, where: jaxops.softmax(x, where=where), (0, None))
    lowered = jax.jit(masked).lower(np.zeros((5, 7, 9, 64)), np.zeros((7, 1, 64), bool))
    assert kernel_calls(lowered) and "9x64xi1" not in lowered.as_text()


@pytest.mark.parametrize("op", OPS[:2])
@pytest.mark.parametrize(
    ("n", "axis"), [(5, 1), (200, 1), (70001, 1), (5, 0), (9001, 0), (150001, 0)]
)
def test_non_finite_and_huge_inputs_agree_with_jax(rng, op, n, axis):
    x = rng.standard_normal((7, n), np.float32)
    x[0, -1], x[1, -1], x[2], x[3, :-1], x[4, :-1] = np.nan, np.inf, -np.inf, -np.inf, -np.inf
    x[4, 0], x[5], x[6] = np.nan, x[5] * 1e30, x[6] + 1e4
    x = x if axis else x.T
    for got in Native(lambda x: getattr(jaxops, op)(x, axis))(x):
        np.testing.assert_allclose(got, getattr(jax.nn, op)(x, axis), rtol=1e-5)


def test_many_float16_zeros_do_not_overflow_the_sum():
    for got in Native(jaxops.softmax)(np.zeros(70000, np.float16)):
        np.testing.assert_array_equal(got, np.float16(1 / 70000))


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0,), (2, 0, 3)])
def test_empty_arrays(shape):
    for axis in range(len(shape)):
        assert (
            jax.grad(lambda x, axis=axis: jaxops.softmax(x, axis, length=1).sum())(
                jnp.zeros(shape)
            ).shape
            == shape
        )


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 5), 1), ((2, 1024), 1), ((2, 70001), 1), ((99, 4), 0)]
)
def test_an_infinite_temperature_gives_equal_weights(rng, op, shape, axis):
    x = rng.standard_normal(shape, np.float32)
    check(op, x, axis, temperature=np.float32(np.inf))
    check(op, x, axis, temperature=np.float32(np.inf), length=np.int32(3))


def test_a_new_temperature_needs_no_compilation(caplog):
    x = jnp.ones((2, 3))
    jaxops.softmax(x, temperature=0.5)
    with jax.log_compiles():
        jaxops.softmax(x, temperature=0.7)
    assert "Compiling" not in caplog.text


def test_a_concrete_array_temperature_under_jit():
    temperature, x = jnp.float32(2), jnp.array([0.0, 2.0])
    got = jax.jit(lambda x: jaxops.softmax(x, temperature=temperature))(x)
    np.testing.assert_allclose(got, jax.nn.softmax(x / 2), rtol=1e-6)


def test_the_temperatures_gradient_ignores_masked_positions():
    def first(temperature, x):
        return jaxops.softmax(x, length=2, temperature=temperature)[0]

    gate = 1 / (1 + np.exp(-1.5))
    got = jax.grad(first)(2.0, jnp.array([3, 0, np.nan]))
    np.testing.assert_allclose(got, -0.75 * gate * (1 - gate), rtol=1e-5)


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ({"x": np.zeros((2, 3), int)}, TypeError, "x must have float32.*int32"),
        ({"axis": 2}, ValueError, "axis must be an axis of x"),
        ({"length": np.zeros(3, int)}, ValueError, r"length must broadcast to \(2,\).*\(3,\)"),
        ({"length": 1.0}, TypeError, "length must have an integer dtype"),
        ({"where": np.ones(2, bool)}, ValueError, r"where must broadcast to \(2, 3\)"),
        ({"where": np.ones(3)}, TypeError, "where must have dtype bool"),
        ({"temperature": 0}, ValueError, "temperature must be positive, got 0"),
        ({"temperature": np.nan}, ValueError, "temperature must be positive"),
        ({"temperature": np.ones(2)}, ValueError, r"temperature must have shape \(\)"),
        ({"dtype": int}, TypeError, "dtype must be float32"),
    ],
)
def test_errors(args, error, message):
    with pytest.raises(error, match=message):
        jaxops.softmax(**{"x": np.zeros((2, 3))} | args)
