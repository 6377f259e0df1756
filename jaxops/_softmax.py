"""softmax, log_softmax and softmin."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxops import _checks, _native
from jaxops._primitive import Op
from jaxops._signature import Signature, axis_names

MAX_ROW = _checks.INT32_MAX - 2**20


def softmax(
    x: ArrayLike,
    axis: int = -1,
    *,
    length: ArrayLike | None = None,
    where: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """`exp(x / temperature)`, normalised to sum to 1 along `axis`.

    Masked positions give 0 and take no gradient, whatever they hold. 16-bit floats are computed
    in float32.

    Args:
        length: Integers that broadcast to `x`'s shape without `axis`, clamped to the axis.
            Positions from there on are masked.
        where: Booleans that broadcast to `x`. False is masked.
        temperature: A positive scalar, which may be traced.
        dtype: The result's; that of `x` by default.
    """
    return _checked(x, axis, length, where, temperature, dtype, log=False, negate=False)


def log_softmax(
    x: ArrayLike,
    axis: int = -1,
    *,
    length: ArrayLike | None = None,
    where: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """The logarithm of `softmax`, with the same arguments. Masked positions give -inf."""
    return _checked(x, axis, length, where, temperature, dtype, log=True, negate=False)


def softmin(
    x: ArrayLike,
    axis: int = -1,
    *,
    length: ArrayLike | None = None,
    where: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """`softmax(-x)`, with the same arguments."""
    return _checked(x, axis, length, where, temperature, dtype, log=False, negate=True)


class _Form(NamedTuple):
    """Which member of the family a call is, and which operands follow its arrays."""

    log: bool
    negate: bool
    has_temperature: bool
    has_length: bool
    has_where: bool


def _checked(
    x: Any,
    axis: Any,
    length: Any,
    where: Any,
    temperature: Any,
    dtype: Any,
    *,
    log: bool,
    negate: bool,
) -> jax.Array:
    return _softmax(
        _checks.array("x", x),
        None
        if isinstance(temperature, (float, int)) and temperature == 1
        else _positive(temperature),
        length if length is None else _checks.array("length", length),
        where if where is None else _checks.array("where", where),
        _checks.static_int("axis", axis),
        dtype if dtype is None else _checks.float_dtype("dtype", dtype),
        log,
        negate,
    )


def _positive(temperature: Any) -> Any:
    if isinstance(temperature, (float, int)):
        positive = temperature > 0
    else:
        temperature = _checks.array("temperature", temperature)
        traced = isinstance(temperature, jax.core.Tracer)
        positive = traced or bool((np.asarray(temperature).real > 0).all())
    if not positive:
        raise ValueError(f"temperature must be positive, got {temperature}")
    return temperature


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7))
def _softmax(
    x: jax.Array,
    temperature: jax.Array | None,
    length: jax.Array | None,
    where: jax.Array | None,
    axis: int,
    dtype: np.dtype | None,
    log: bool,
    negate: bool,
) -> jax.Array:
    x = _checks.floats("x", x)
    axis = _checks.axis_of("axis", axis, "x", x.shape)
    _checks.indexable(f"the length of x along axis {axis}", x.shape[axis], MAX_ROW)
    dtype = x.dtype if dtype is None else dtype
    # The kernels convert between float32 and the 16-bit types, and XLA does the rest.
    if dtype == np.float64:
        x = x.astype(dtype)
    stored = (
        dtype
        if dtype.itemsize + x.dtype.itemsize == 6 or dtype == x.dtype
        else _checks.real_dtype(x.dtype)
    )

    extras = []
    if temperature is not None:
        temperature = _checks.shaped(
            "temperature", _checks.numbers("temperature", temperature), (), "a scalar"
        )
        extras.append(temperature.astype(_checks.real_dtype(x.dtype)).reshape((1,) * x.ndim))
    if length is not None:
        length = _checks.saturate(_checks.integers("length", length), np.int32)
        rows = x.shape[:axis] + x.shape[axis + 1 :]
        extras.append(
            jnp.expand_dims(_checks.broadcastable("length", length, rows, "x without axis"), axis)
        )
    if where is not None:
        extras.append(
            _checks.broadcastable("where", _checks.booleans("where", where), x.shape, "that of x")
        )
    form = _Form(log, negate, temperature is not None, length is not None, where is not None)
    return softmax_op(x, *extras, batch_rank=axis, form=form, dtype=stored)[0].astype(dtype)


def _signature(x: Any, *others: Any, dtype: np.dtype, **params: Any) -> Signature:
    inner = axis_names("inner", x.ndim - 1)
    return Signature(
        [("n", *inner)] * (1 + len(others)), [("n", *inner)], [dtype], independent=inner
    )


def _scale_and_mask(
    x: jax.Array, extras: Sequence[jax.Array], form: _Form
) -> tuple[Any, jax.Array]:
    rest = iter(extras)
    scale = (-1 if form.negate else 1) / (next(rest) if form.has_temperature else 1)
    kept = jnp.ones_like(x, bool)
    if form.has_length:
        kept &= jax.lax.broadcasted_iota(np.int32, x.shape, 0) < next(rest)
    return scale, kept & next(rest) if form.has_where else kept


def _reference(
    x: jax.Array, *extras: jax.Array, form: _Form, dtype: np.dtype
) -> Sequence[jax.Array]:
    scale, kept = _scale_and_mask(x, extras, form)
    scaled = jnp.where(kept, x.astype(_checks.real_dtype(x.dtype)) * scale, -jnp.inf)
    y = (jax.nn.log_softmax if form.log else jax.nn.softmax)(scaled, axis=0)
    return [jnp.where(kept, y, -jnp.inf if form.log else 0).astype(dtype)]


def _tangent_reference(
    dx: jax.Array, y: jax.Array, *extras: jax.Array, form: _Form, dtype: np.dtype, transposed: bool
) -> Sequence[jax.Array]:
    scale, kept = _scale_and_mask(y, extras, form)
    dx, y = (jnp.where(kept, a, 0).astype(_checks.real_dtype(y.dtype)) for a in (dx, y))
    total = functools.partial(jnp.sum, axis=0, keepdims=True)
    if not form.log:
        dy = y * (dx - total(y * dx))
    else:
        dy = dx - (jnp.exp(y) * total(dx) if transposed else total(jnp.exp(y) * dx))
    return [jnp.where(kept, scale * dy, 0).astype(dtype)]


def _declare(name: str, reference: Any, arrays: int) -> Op:
    def workspace(x: Any, *others: Any, **params: Any) -> int:
        return _native.cpu.softmax_workspace(x.shape[0], math.prod(x.shape[1:]), x.dtype.itemsize)

    return Op(
        name,
        _signature,
        reference,
        attributes=lambda *operands, form, dtype, **rest: form._asdict() | rest,
        cuda_workspace_bytes=workspace,
        first_broadcast=arrays,
        auto_partitionable=lambda *xs, form, **rest: (
            not form.has_where or xs[-1].shape == xs[0].shape
        ),
    )


softmax_op = _declare("softmax", _reference, 1)
tangent_op = _declare("softmax_tangent", _tangent_reference, 2)


def _jvp(results: Any, operands: Any, tangents: Any, *, form: _Form, **params: Any) -> Any:
    (y,), (x, *extras), dx = results, operands, tangents[0]
    if form.has_temperature and tangents[1] is not None:
        # A warmer temperature acts as a smaller x.
        shrink = jnp.where(jnp.isfinite(x), x, 0).astype(extras[0].dtype) * (
            -tangents[1] / extras[0]
        )
        dx = shrink if dx is None else dx.astype(shrink.dtype) + shrink
    return tangent_op(dx.astype(y.dtype), y, *extras, form=form, transposed=False, **params)


def _transpose(cotangent: jax.Array, dx: Any, *others: Any, transposed: bool, **params: Any) -> Any:
    return tangent_op(cotangent, *others, transposed=not transposed, **params)[0]


softmax_op.define_jvp(_jvp)
tangent_op.define_linear(_transpose)
