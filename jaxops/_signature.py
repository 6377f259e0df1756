"""How an op describes the axes of one batch item."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

type Axes = tuple[str, ...]


def axis_names(prefix: str, count: int) -> Axes:
    return tuple(f"{prefix}{i}" for i in range(count))


def items_of(operands: Sequence[Any], batch_rank: int) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.shape[batch_rank:], x.dtype) for x in operands]


def type_like(aval: Any, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """A type with the mesh and the varying axes of `aval`."""
    sharding = aval.sharding.update(spec=jax.P())
    return aval.update(shape=shape, dtype=np.dtype(dtype), weak_type=False, sharding=sharding)


@dataclass(frozen=True)
class Signature:
    """Axes are named as in einsum: the same name means the same size."""

    operands: Sequence[Axes]
    results: Sequence[Axes]
    dtypes: Sequence[DTypeLike]
    # Sizes of the result axes that no operand has.
    new_sizes: Mapping[str, int] = field(default_factory=dict)
    # Axes along which the op can be computed piece by piece. Every result has them.
    independent: Collection[str] = ()
    # Where those pieces must be multiples of some size.
    granules: Mapping[str, int] = field(default_factory=dict)

    def batched(self, batch_rank: int) -> Signature:
        batch = axis_names("batch", batch_rank)
        return replace(
            self,
            operands=[batch + axes for axes in self.operands],
            results=[batch + axes for axes in self.results],
            independent=(*batch, *self.independent),
        )

    def sizes(self, operands: Sequence[Any]) -> dict[str, Any]:
        sizes = dict(self.new_sizes)
        for axes, operand in zip(self.operands, operands, strict=True):
            sizes = dict(zip(axes, operand.shape, strict=True)) | sizes
        return sizes
