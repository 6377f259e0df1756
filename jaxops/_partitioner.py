"""Under automatic sharding, runs an op on whichever shards XLA's partitioner settles on."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
lazy from jax.experimental.custom_partitioning import (
    ArrayMapping,
    SdyShardingRule,
    custom_partitioning,
)

from jaxops._sharding import Function, Placement
from jaxops._signature import Signature


def context_with_mesh(ctx: Any) -> Any | None:
    """The lowering context that `custom_partitioning` needs, or None where it cannot be used."""
    module, axes = ctx.module_context, ctx.module_context.axis_context
    # An exported program cannot call back into Python.
    if module.lowering_parameters.for_export or hasattr(axes, "manual_axes"):
        return None
    meshes = [axes.abstract_mesh, *(aval.sharding.mesh for aval in ctx.avals_in)]
    mesh = next((m for m in meshes if m is not None and m.size == axes.num_devices), None)
    if mesh is None or mesh.explicit_axes:
        return None
    # Shardings refer to devices by their place in the mesh, so any will do.
    devices = axes.device_assignment or tuple(jax.devices(module.platforms[0])[: mesh.size])
    if len(devices) != mesh.size:
        return None
    axes = dataclasses.replace(axes, device_assignment=devices, abstract_mesh=mesh)
    return ctx.replace(module_context=module.replace(axis_context=axes))


def partitioned(
    whole: Function,
    on_shards: Callable[[Placement], Function],
    signature: Signature,
    split: str | None,
) -> Function:
    """`on_shards(placement)` computes a device's part of `whole`."""

    def partition(mesh: Any, operands: Sequence[Any], results: Any) -> Any:
        placement = Placement(signature, operands, [x.sharding for x in operands], split)
        ins, outs = (
            tuple(jax.NamedSharding(mesh, spec) for spec in specs)
            for specs in (placement.in_specs, placement.out_specs)
        )
        return mesh, lambda *shards: tuple(on_shards(placement)(*shards)), outs, ins

    arrays = [*signature.operands, *signature.results]
    divisible = {*signature.independent, split}
    rule = SdyShardingRule(
        tuple(ArrayMapping(*axes) for axes in signature.operands),
        tuple(ArrayMapping(*axes) for axes in signature.results),
        need_replication_factors=tuple(
            dict.fromkeys(a for axes in arrays for a in axes if a not in divisible)
        ),
    )
    function = custom_partitioning(lambda *operands: tuple(whole(*operands)))
    function.def_partition(partition, sharding_rule=rule)
    return function
