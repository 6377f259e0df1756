"""Keeps an op's independent axes sharded, under each of JAX's three ways to shard."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxops._signature import Axes, Signature

type Function = Callable[..., Sequence[jax.Array]]


def varying_axes(values: Any) -> frozenset[Any]:
    """The `shard_map` axes over which any leaf varies."""
    leaves = jax.tree.leaves(values)
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in leaves))


def vary_over(axes: frozenset[Any], values: Any) -> Any:
    def cast(x: jax.Array) -> jax.Array:
        missing = axes - varying_axes(x)
        return jax.lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x

    return jax.tree.map(cast, values)


def per_item(like: jax.Array, value: Any, *shape: int) -> jax.Array:
    """Broadcasts `value` to `[batch, *shape]`, sharded as the first axis of `like` is."""
    sharding, full = jax.typeof(like).sharding, jnp.broadcast_to(value, (like.shape[0], *shape))
    if not sharding.mesh.explicit_axes:
        return full
    return jax.reshard(full, sharding.update(spec=PartitionSpec(*sharding.spec[:1])))


def as_names(entry: Any) -> tuple[Any, ...]:
    """The mesh axes in one entry of a spec."""
    return entry if isinstance(entry, tuple) else (entry,)


class Shards(NamedTuple):
    """The manual mesh axes that divide an array's last axis, and that axis's whole size."""

    names: tuple[Any, ...]
    size: int

    @staticmethod
    def of(option: str, names: Any, local_size: int) -> Shards:
        names = as_names(names)
        try:
            return Shards(names, local_size * lax.axis_size(names))
        except NameError:
            raise ValueError(
                f"{option} must name axes of an enclosing shard_map, got {names}"
            ) from None

    def first_position(self, local_size: int) -> jax.Array:
        return lax.axis_index(self.names) * np.int32(local_size)

    def positions(self, local_size: int) -> jax.Array:
        return self.first_position(local_size) + jnp.arange(local_size, dtype=np.int32)

    def padding(self, local_size: int) -> int:
        """How many positions of uneven shards lie past the end."""
        return local_size * lax.axis_size(self.names) - self.size

    def fill_padding(self, x: jax.Array, value: Any) -> jax.Array:
        if not self.padding(x.shape[-1]):
            return x
        inside = self.positions(x.shape[-1]) < self.size
        return jnp.where(inside, _bits(x), _bits(np.asarray(value, x.dtype))).view(x.dtype)

    def concatenate(self, x: jax.Array) -> jax.Array:
        # Only `shard_map` tracks which values vary.
        to = "invarying" if varying_axes(lax.axis_index(self.names)) else "varying"
        gather = functools.partial(
            lax.all_gather, axis_name=self.names, axis=x.ndim - 1, tiled=True, to=to
        )
        exactly: Any = jax.custom_jvp(lambda x: gather(_bits(x)).view(x.dtype))
        exactly.defjvps(lambda tangent, *primals: gather(tangent))
        return exactly(x) if jnp.issubdtype(x.dtype, jnp.floating) else gather(x)


def _bits(x: Any) -> Any:
    """XLA may convert floats that it only moves, and lose the sign of a NaN."""
    return x.view(f"u{x.dtype.itemsize}")


class Placement:
    """Which mesh axes divide an op's independent axes, and its `split` axis if it has one."""

    def __init__(
        self,
        signature: Signature,
        operands: Sequence[Any],
        shardings: Sequence[Any],
        split: str | None,
    ) -> None:
        # The first operand to shard an axis decides, and a mesh axis serves one axis only.
        placed: dict[str, tuple[Any, ...]] = {}
        self.mesh_axes: set[Any] = set()
        sizes = signature.sizes(operands)
        for axes, sharding in zip(signature.operands, shardings, strict=True):
            for axis, entry in zip(axes, sharding.spec, strict=False):
                if entry is None or axis in placed or axis not in (*signature.independent, split):
                    continue
                names = as_names(entry)
                piece = -(-sizes[axis] // math.prod(sharding.mesh.shape[name] for name in names))
                if (
                    self.mesh_axes.isdisjoint(names)
                    and piece % signature.granules.get(axis, 1) == 0
                ):
                    placed[axis] = names
                    self.mesh_axes.update(names)

        self.in_specs = tuple(
            PartitionSpec(
                *(
                    placed.get(a) if n == sizes[a] else None
                    for a, n in zip(axes, x.shape, strict=True)
                )
            )
            for axes, x in zip(signature.operands, operands, strict=True)
        )
        self.out_specs = [PartitionSpec(*map(placed.get, axes)) for axes in signature.results]
        self.shards = Shards(placed[split], sizes[split]) if split in placed else None


def call_on_shards(
    function: Function,
    signature: Signature,
    operands: Sequence[jax.Array],
    split: tuple[str, Function] | None = None,
) -> Sequence[jax.Array]:
    """Calls `function`. Explicit mesh axes become manual, so it sees only local arrays.

    `split` names one more axis that may stay sharded, and a function to call instead if it is.
    """

    def local(*shards: jax.Array) -> list[jax.Array]:
        return list(function(*vary_over(varying_axes(shards), shards)))

    shardings = [jax.typeof(x).sharding for x in operands]
    mesh = next((s.mesh for s in shardings if s.mesh.explicit_axes), None)
    if mesh is None:
        return local(*operands)

    placement = Placement(signature, operands, shardings, split[0] if split else None)
    placed = [
        jax.reshard(x, jax.NamedSharding(mesh, in_spec))
        for x, in_spec in zip(operands, placement.in_specs, strict=True)
    ]
    # Under a vmap of a sharded axis, the batching rule comes back here with that axis in view.
    if not placement.mesh_axes:
        return local(*placed)

    # XLA crashes on an empty operand of a `shard_map`, so those are made again inside it.
    def on_shards(*given: jax.Array | None) -> list[jax.Array]:
        shards = [
            jnp.zeros(jax.typeof(x).sharding.shard_shape(x.shape), x.dtype)
            if shard is None
            else shard
            for x, shard in zip(placed, given, strict=True)
        ]
        return list(
            split[1](placement.shards, *shards) if split and placement.shards else local(*shards)
        )

    mapped = jax.shard_map(
        on_shards,
        mesh=mesh,
        in_specs=placement.in_specs,
        out_specs=placement.out_specs,
        # No names means every axis but those that an enclosing vmap has taken.
        axis_names=placement.mesh_axes if mesh.auto_axes else set(),
    )
    return mapped(*(None if 0 in x.shape else x for x in placed))


def is_device_local(axis_context: Any) -> bool:
    """Whether XLA's partitioner will leave a call in this lowering context alone."""
    if hasattr(axis_context, "manual_axes"):
        sizes = axis_context.mesh.shape.items()
        return all(size == 1 or name in axis_context.manual_axes for name, size in sizes)
    return axis_context.num_devices == 1


def without_broadcasts(signature: Signature, operands: Sequence[Any]) -> list[tuple[int, ...]]:
    """The operands' shapes with every independent axis at its full size."""
    sizes = signature.sizes(operands)
    return [
        tuple(
            sizes[a] if a in signature.independent else n
            for a, n in zip(axes, x.shape, strict=True)
        )
        for x, axes in zip(operands, signature.operands, strict=True)
    ]


def call_with_leading(
    function: Function, signature: Signature, leading: Sequence[str], operands: Sequence[jax.Array]
) -> list[jax.Array]:
    """Calls `function` with the `leading` axes in front, and size-1 axes in their old places.

    XLA partitions a custom call along its leading axes only.
    """
    front = tuple(range(len(leading)))

    def places(axes: Axes) -> tuple[int, ...]:
        return tuple(map(axes.index, leading))

    def behind(axes: Axes) -> tuple[int, ...]:
        return tuple(len(front) + place for place in places(axes))

    moved = [
        jnp.expand_dims(jnp.moveaxis(x, places(axes), front), behind(axes))
        for x, axes in zip(operands, signature.operands, strict=True)
    ]
    return [
        jnp.moveaxis(jnp.squeeze(y, behind(axes)), front, places(axes))
        for y, axes in zip(function(*moved), signature.results, strict=True)
    ]


def batch_sharding_rule(operands: Sequence[Any], results: Sequence[Any], batch_rank: int) -> str:
    """The Shardy rule under which only the batch axes of a custom call may be sharded."""
    sizes = list(operands[0].shape[:batch_rank])

    def factor(index: int) -> str:
        return chr(ord("i") + index) if index < 18 else f"z_{index - 17}"

    def factors(avals: Sequence[Any]) -> str:
        lists = []
        for aval in avals:
            core = range(len(sizes), len(sizes) + aval.ndim - batch_rank)
            sizes.extend(aval.shape[batch_rank:])
            lists.append(f"[{', '.join(map(factor, [*range(batch_rank), *core]))}]")
        return ", ".join(lists)

    mapping = f"({factors(operands)})->({factors(results)})"
    extents = ", ".join(f"{factor(i)}={size}" for i, size in enumerate(sizes))
    whole = ", ".join(map(factor, range(batch_rank, len(sizes))))
    return f"#sdy.op_sharding_rule<{mapping} {{{extents}}} need_replication={{{whole}}}, custom>"
