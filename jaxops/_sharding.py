"""Keeps an op's independent axes sharded, under each of JAX's three ways to shard."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxops._signature import Axes, Signature

Function = Callable[..., Sequence[jax.Array]]


def varying_axes(values: Any) -> frozenset[Any]:
    """The `shard_map` axes over which any leaf varies."""
    leaves = jax.tree.leaves(values)
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in leaves))


def vary_over(axes: frozenset[Any], values: Any) -> Any:
    def cast(x: jax.Array) -> jax.Array:
        missing = axes - varying_axes(x)
        return jax.lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x

    return jax.tree.map(cast, values)


def call_on_shards(
    function: Function, signature: Signature, operands: Sequence[jax.Array]
) -> Sequence[jax.Array]:
    """Calls `function`. Explicit mesh axes become manual, so it sees only local arrays."""

    def local(*shards: jax.Array) -> list[jax.Array]:
        return list(function(*vary_over(varying_axes(shards), shards)))

    shardings = [jax.typeof(x).sharding for x in operands]
    mesh = next((s.mesh for s in shardings if s.mesh.explicit_axes), None)
    if mesh is None:
        return local(*operands)

    # The first operand to shard an axis decides, and a mesh axis serves one axis only.
    placement: dict[str, tuple[Any, ...]] = {}
    for axes, sharding in zip(signature.operands, shardings, strict=True):
        for axis, entry in zip(axes, sharding.spec, strict=False):
            names = entry if isinstance(entry, tuple) else (entry,)
            taken = any(name in used for used in placement.values() for name in names)
            if entry is not None and axis in signature.independent and not taken:
                placement.setdefault(axis, names)

    sizes = signature.sizes(operands)

    def spec(axes: Axes, shape: Sequence[int]) -> PartitionSpec:
        full = [size == sizes[axis] for axis, size in zip(axes, shape, strict=True)]
        return PartitionSpec(
            *(placement.get(a) if f else None for a, f in zip(axes, full, strict=True))
        )

    in_specs = tuple(map(spec, signature.operands, (x.shape for x in operands)))
    placed = [
        jax.reshard(x, jax.NamedSharding(mesh, in_spec))
        for x, in_spec in zip(operands, in_specs, strict=True)
    ]
    # Under a vmap of a sharded axis, the batching rule comes back here with that axis in view.
    if not placement:
        return local(*placed)
    # No names means every axis but those that an enclosing vmap has taken.
    manual = {name for names in placement.values() for name in names} if mesh.auto_axes else set()
    out_specs = [PartitionSpec(*map(placement.get, axes)) for axes in signature.results]
    mapped = jax.shard_map(
        local, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=manual
    )
    return mapped(*placed)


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
