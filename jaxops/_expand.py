"""expand, and the sum over tiles that is its transpose."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops import _checks, _movement, _native
from jaxops._primitive import Op
from jaxops._signature import Signature, axis_names

type Shape = tuple[int, ...]


def expand(x: ArrayLike, times: int | Sequence[int]) -> jax.Array:
    """Repeats `x` as a whole `times[i]` times along each axis, as `jnp.tile` does.

    The shorter of `x.shape` and `times` is padded with ones in front.
    """
    return _expand(_checks.array("x", x), _checks.static_ints("times", times))


@functools.partial(jax.jit, static_argnums=1)
def _expand(x: jax.Array, times: Shape) -> jax.Array:
    x = jnp.expand_dims(x, tuple(range(len(times) - x.ndim)))
    times = (1,) * (x.ndim - len(times)) + times
    batch_rank = len(list(itertools.takewhile(lambda count: count == 1, times)))

    def tile(data: jax.Array) -> jax.Array:
        counts = times[batch_rank:] + (1,) * (data.ndim - x.ndim)
        return expand_op(data, batch_rank=batch_rank, times=counts)[0]

    return _movement.on_key_data(tile, x)


def _signature(x: Any, shape: Shape, times: Shape) -> Signature:
    given = axis_names("axis", x.ndim)
    made = tuple(
        axis if count == 1 else f"new_{axis}" for axis, count in zip(given, times, strict=True)
    )
    sizes = dict(zip(made, shape, strict=True))
    new_sizes = {axis: size for axis, size in sizes.items() if axis not in given}
    return Signature([given], [made], [x.dtype], new_sizes, [a for a in made if a in given])


def _tiled_shape(shape: Shape, times: Shape) -> Shape:
    return tuple(size * count for size, count in zip(shape, times, strict=True))


def _sum_reference(tiled: jax.Array, *, shape: Shape, times: Shape) -> Sequence[jax.Array]:
    factors = itertools.chain(*zip(times, _small_shape(tiled, shape, times), strict=True))
    split = _movement.for_adding(tiled).reshape(tuple(factors))
    return [split.sum(tuple(range(0, split.ndim, 2))).astype(tiled.dtype)]


def _small_shape(tiled: Any, shape: Shape, times: Shape) -> Shape:
    """An axis that is not repeated may be sharded, so its size comes from the operand."""
    return tuple(
        own if count == 1 else size
        for own, size, count in zip(tiled.shape, shape, times, strict=True)
    )


def _sum_workspace(tiled: Any, *, shape: Shape, times: Shape) -> int:
    parts, part_bytes = _movement.float_parts(tiled.dtype)
    sums = parts * math.prod(_small_shape(tiled, shape, times))
    return _native.cpu.sum_tiles_workspace(sums, math.prod(times), part_bytes)


expand_op = Op(
    "expand",
    lambda x, *, times: _signature(x, _tiled_shape(x.shape, times), times),
    lambda x, *, times: [jnp.tile(x, times)],
    attributes=lambda x, **params: {},
    has_kernel=_movement.can_copy,
)
sum_tiles_op = Op(
    "sum_tiles",
    lambda tiled, *, shape, times: _signature(tiled, shape, times),
    _sum_reference,
    attributes=lambda tiled, **params: {},
    cuda_workspace_bytes=_sum_workspace,
    has_kernel=_movement.can_add,
)


def _transpose_expand(cotangent: jax.Array, x: Any, *, batch_rank: int, times: Shape) -> jax.Array:
    return sum_tiles_op(cotangent, batch_rank=batch_rank, shape=x.shape[batch_rank:], times=times)[
        0
    ]


expand_op.define_linear(_transpose_expand)
sum_tiles_op.define_linear(
    lambda cotangent, tiled, *, shape, **params: expand_op(cotangent, **params)[0]
)
