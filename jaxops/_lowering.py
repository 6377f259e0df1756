"""Lowers an op to its kernel's custom call, or to its reference where the kernel cannot run."""

import functools
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jaxops import _native, _partitioner, _sharding
from jaxops._sharding import Function, Placement
from jaxops._signature import items_of, type_like
lazy from jaxops._primitive import Op


def register(op: Op) -> None:
    mlir.register_lowering(op.primitive, functools.partial(_to_reference, op))
    if op.attributes:
        mlir.register_lowering(op.primitive, functools.partial(_lower, op, False), platform="cpu")
        mlir.register_lowering(op.primitive, functools.partial(_for_cuda, op), platform="cuda")


def _for_cuda(op: Op, ctx: Any, *operands: Any, **params: Any) -> Any:
    if _native.cuda:
        return _lower(op, True, ctx, *operands, **params)
    _warn_of_missing_cuda()
    return _to_reference(op, ctx, *operands, **params)


@functools.cache
def _warn_of_missing_cuda() -> None:
    warnings.warn(
        "This jaxops has no CUDA kernels, so its ops run as slower plain JAX on the GPU. "
        + _native.HOW_TO_GET_CUDA,
        stacklevel=1,
    )


def _lower(op: Op, cuda: bool, ctx: Any, *operands: Any, batch_rank: int, **params: Any) -> Any:
    partitioned = not _sharding.is_device_local(ctx.module_context.axis_context)
    if partitioned and op.follows_partitioner and (meshed := _partitioner.context_with_mesh(ctx)):
        return _to_function(_on_shards(op, ctx.avals_in, batch_rank, params), meshed, operands)

    empty = any(0 in aval.shape for aval in (*ctx.avals_in, *ctx.avals_out))
    if not _has_kernel(op, cuda, ctx.avals_in, batch_rank, params) or (
        partitioned and (empty or not op.auto_partitionable(*ctx.avals_in, **params))
    ):
        return _to_reference(op, ctx, *operands, batch_rank=batch_rank, **params)
    if partitioned and (rearranged := _for_partitioner(op, ctx.avals_in, batch_rank, params)):
        return _to_function(rearranged, ctx, operands)

    items, results = items_of(ctx.avals_in, batch_rank), list(ctx.avals_out)
    workspace = op.cuda_workspace_bytes if cuda else None
    if workspace and (size := workspace(*items, **params)) != 0:
        results.append(type_like(results[0], (*results[0].shape[:batch_rank], size), np.uint8))
    lowering = jax.ffi.ffi_lowering(
        op.primitive.name,
        operand_output_aliases=dict(op.aliases),
        extra_attributes=_partitioning(ctx.avals_in, results, batch_rank) if partitioned else {},
    )
    assert op.attributes
    attributes = {
        name: np.float64(value) if isinstance(value, float) else np.int64(value)
        for name, value in op.attributes(*items, **params).items()
    }
    attributes["batch_rank"] = np.int64(batch_rank)
    apart = _kept_apart(operands, list(op.aliases))
    return lowering(ctx.replace(avals_out=results), *apart, **attributes)[: len(ctx.avals_out)]


def _has_kernel(op: Op, cuda: bool, avals: Sequence[Any], batch_rank: int, params: Any) -> bool:
    items = items_of(avals, batch_rank)
    broadcast = [x for i, x in enumerate(avals) if op.broadcasts(i)]
    if not op.has_kernel(*items, **params) or any(_parts(x, avals[0]) > 4 for x in broadcast):
        return False
    if not cuda:
        return True
    sizes = op.signature(*items, **params).sizes(items)
    plans = not any(jax.export.is_symbolic_dim(sizes[axis]) for axis in sizes.keys() - {"item"})
    return (plans or not op.cuda_workspace_bytes) and op.has_cuda_kernel(*items, **params)


def _parts(operand: Any, full: Any) -> int:
    """Runs of axes that are all broadcast or all not. The kernels index up to four."""
    kinds = (size == 1 for size, whole in zip(operand.shape, full.shape, strict=True) if whole != 1)
    return len(list(itertools.groupby(kinds)))


def _on_shards(op: Op, avals: Sequence[Any], batch_rank: int, params: Any) -> Function:
    def on_shards(placement: Placement) -> Function:
        return functools.partial(op, batch_rank=batch_rank, shards=placement.shards, **params)

    whole = functools.partial(op.batched_reference, batch_rank=batch_rank, **params)
    signature = op.batched_signature(avals, batch_rank, params)
    return _partitioner.partitioned(whole, on_shards, signature, op.split[0] if op.split else None)


def _for_partitioner(op: Op, avals: Any, batch_rank: int, params: Any) -> Function | None:
    """The call with all its independent axes in front and at full size, unless it is so already."""
    items = items_of(avals, batch_rank)
    signature = op.signature(*items, **params)
    sizes = signature.sizes(items)
    inner = [axis for axis in signature.independent if sizes[axis] != 1]
    batched = signature.batched(batch_rank)
    shapes = _sharding.without_broadcasts(batched, avals)
    if not inner and shapes == [aval.shape for aval in avals]:
        return None
    bind = functools.partial(op.primitive.bind, batch_rank=batch_rank + len(inner), **params)
    return lambda *operands: _sharding.call_with_leading(
        bind, batched, inner, list(map(jnp.broadcast_to, operands, shapes, strict=True))
    )


def _partitioning(operands: Any, results: Any, batch_rank: int) -> dict[str, Any]:
    frontend = {"num_batch_dims": ir.StringAttr.get(str(batch_rank))}
    attributes: dict[str, Any] = {"mhlo.frontend_attributes": ir.DictAttr.get(frontend)}
    if not any(jax.export.is_symbolic_dim(size) for aval in operands for size in aval.shape):
        rule = _sharding.batch_sharding_rule(operands, results, batch_rank)
        attributes["sdy.sharding_rule"] = ir.Attribute.parse(rule)
    return attributes


def _kept_apart(operands: Sequence[Any], overwritten: Sequence[int]) -> list[Any]:
    """Where XLA:GPU fuses a call with a slice, it gives equal operands one buffer, even if the call
    overwrites them. A new cache's keys and values are equal, and a barrier hides that."""
    if len(overwritten) < 2:
        return list(operands)
    barrier = stablehlo.OptimizationBarrierOp([operands[i] for i in overwritten])
    hidden = dict(zip(overwritten, barrier.results, strict=True))
    return [hidden.get(i, x) for i, x in enumerate(operands)]


def _to_reference(op: Op, ctx: Any, *operands: Any, **params: Any) -> Any:
    return _to_function(functools.partial(op.batched_reference, **params), ctx, operands)


def _to_function(function: Function, ctx: Any, operands: Any) -> Any:
    # Which values vary over manual axes was checked when the op was traced. A reference is written
    # without that in mind.
    def plain(avals: Any) -> list[Any]:
        return [aval.update(manual_axis_type=jax.sharding.ManualAxisType()) for aval in avals]

    ctx = ctx.replace(avals_in=plain(ctx.avals_in), avals_out=plain(ctx.avals_out))
    return mlir.lower_fun(function)(ctx, *operands)
