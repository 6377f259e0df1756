"""Turns one declaration of an op into a JAX primitive. Only this file uses JAX's interpreters."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jaxlib.mlir import ir

from jaxops import _native, _sharding
from jaxops._sharding import Function
from jaxops._signature import Signature


@dataclass(eq=False)
class Op:
    """An op with a native kernel, whose custom call is named "jaxops_" + `name`.

    The declaration covers one batch item. Each callable in it takes that item's operands (only
    `reference` gets their values) and then the op's static parameters by keyword. A call gives
    every operand and result the same `batch_rank` leading axes.
    """

    name: str
    signature: Callable[..., Signature]
    # Plain JAX: the op's specification, and what runs wherever the kernel cannot.
    reference: Function
    # The integers and floats that the handler reads. Sizes come from its buffers.
    attributes: Callable[..., Mapping[str, int | float]]
    cuda_workspace_bytes: Callable[..., int] = lambda *operands, **params: 0
    has_kernel: Callable[..., bool] = lambda *operands, **params: True
    # From operand to the result that may overwrite it.
    aliases: Mapping[int, int] = field(default_factory=dict)
    # False if an operand is shared along an independent axis: XLA's partitioner would cut it.
    auto_partitionable: bool = True

    def __post_init__(self) -> None:
        self.primitive = primitive = Primitive(f"jaxops_{self.name}")
        primitive.multiple_results = True
        primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(self._abstract_eval)
        self.define_batching(self.batch_in_front)
        mlir.register_lowering(primitive, self._lower_reference)
        mlir.register_lowering(primitive, functools.partial(self._lower, False), platform="cpu")
        mlir.register_lowering(primitive, self._lower_for_cuda, platform="cuda")

    def __call__(self, *operands: Any, batch_rank: int = 0, **params: Any) -> Sequence[jax.Array]:
        bind = functools.partial(self.primitive.bind, batch_rank=batch_rank, **params)
        signature = self._batched_signature(operands, batch_rank, params)
        return _sharding.call_on_shards(bind, signature, operands)

    def define_batching(self, rule: Callable[..., tuple[Sequence[jax.Array], int]]) -> None:
        """`rule(mapped_axis, operands, dims, **params)` returns results and their mapped dim."""

        def batch(mapped: Any, operands: Any, dims: Any, **params: Any) -> tuple[Any, list[Any]]:
            if all(dim is None for dim in dims):
                results, dim = self(*operands, **params), None
            else:
                results, dim = rule(mapped, operands, dims, **params)
            return results, [dim] * len(results)

        batching.fancy_primitive_batchers[self.primitive] = batch

    def batch_in_front(
        self, mapped: Any, operands: Any, dims: Any, *, batch_rank: int, **params: Any
    ) -> tuple[Sequence[jax.Array], int]:
        """The default batching rule: the mapped axis becomes one more batch axis."""
        operands = [
            batching.bdim_at_front(x, dim, mapped.size, mapped.explicit_mesh_axis)
            for x, dim in zip(operands, dims, strict=True)
        ]
        return self(*operands, batch_rank=batch_rank + 1, **params), 0

    def differentiate_as(self, recompute: Function) -> None:
        """For ops that select: `recompute(results, *operands, **params)` gives one item's results
        again in differentiable JAX, with the selection held fixed."""

        def jvp(primals: Any, tangents: Any, *, batch_rank: int, **params: Any) -> Any:
            results = self(*primals, batch_rank=batch_rank, **params)
            moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
            batched = _over_batch(functools.partial(recompute, **params), batch_rank)

            def of_moving(*values: jax.Array) -> list[jax.Array]:
                operands = dict(enumerate(primals)) | dict(zip(moving, values, strict=True))
                return list(batched(results, *operands.values()))

            _, changes = jax.jvp(
                of_moving, [primals[i] for i in moving], [tangents[i] for i in moving]
            )
            return results, [
                ad.Zero(jax.typeof(y).to_tangent_aval()) if dy.dtype == jax.dtypes.float0 else dy
                for y, dy in zip(results, changes, strict=True)
            ]

        ad.primitive_jvps[self.primitive] = jvp

    def define_linear(self, transpose: Callable[..., jax.Array], **tangent_params: Any) -> None:
        """For an op with one result that is linear in its first operand, the only float one.

        `transpose(cotangent, first_operand_type, *other_operands, **params)` sees batch axes too.
        `tangent_params` replace the call's own when the op is applied to a tangent.
        """

        def jvp(primals: Any, tangents: Any, **params: Any) -> Any:
            tangent = self(tangents[0], *primals[1:], **params | tangent_params)
            return self(*primals, **params), tangent

        def rule(cotangents: Any, first: Any, *others: Any, **params: Any) -> list[Any]:
            (cotangent,) = cotangents
            if type(cotangent) is ad.Zero:
                return [None] * (1 + len(others))
            return [transpose(cotangent, first.aval, *others, **params), *[None] * len(others)]

        ad.primitive_jvps[self.primitive] = jvp
        ad.primitive_transposes[self.primitive] = rule

    def _batched_signature(self, operands: Any, batch_rank: int, params: Any) -> Signature:
        return self.signature(*_items(operands, batch_rank), **params).batched(batch_rank)

    def _abstract_eval(self, *avals: Any, batch_rank: int, **params: Any) -> list[Any]:
        signature = self._batched_signature(avals, batch_rank, params)
        sizes = signature.sizes(avals)
        return [
            _like(avals[0], tuple(sizes[axis] for axis in axes), dtype)
            for axes, dtype in zip(signature.results, signature.dtypes, strict=True)
        ]

    def _lower_reference(self, ctx: Any, *operands: Any, batch_rank: int, **params: Any) -> Any:
        batched = _over_batch(functools.partial(self.reference, **params), batch_rank)
        return mlir.lower_fun(batched)(ctx, *operands)

    def _lower_for_cuda(self, ctx: Any, *operands: Any, **params: Any) -> Any:
        if _native.cuda:
            return self._lower(True, ctx, *operands, **params)
        _warn_of_missing_cuda()
        return self._lower_reference(ctx, *operands, **params)

    def _lower(self, cuda: bool, ctx: Any, *operands: Any, batch_rank: int, **params: Any) -> Any:
        items = _items(ctx.avals_in, batch_rank)
        partitioned = not _sharding.is_device_local(ctx.module_context.axis_context)
        empty = any(0 in aval.shape for aval in (*ctx.avals_in, *ctx.avals_out))
        # The workspace's size follows from an item's shape, so that cannot be symbolic.
        if (
            not self.has_kernel(*items, **params)
            or (cuda and not _is_static(items))
            or (partitioned and (empty or not self.auto_partitionable))
        ):
            return self._lower_reference(ctx, *operands, batch_rank=batch_rank, **params)

        if partitioned:
            signature = self.signature(*items, **params)
            sizes = signature.sizes(items)
            if inner := [axis for axis in signature.independent if sizes[axis] != 1]:
                bind = functools.partial(
                    self.primitive.bind, batch_rank=batch_rank + len(inner), **params
                )
                batched = signature.batched(batch_rank)
                return mlir.lower_fun(
                    lambda *xs: _sharding.call_with_leading(bind, batched, inner, xs)
                )(ctx, *operands)

        results = list(ctx.avals_out)
        if cuda and (size := self.cuda_workspace_bytes(*items, **params)):
            results.append(_like(results[0], (*results[0].shape[:batch_rank], size), np.uint8))
        lowering = jax.ffi.ffi_lowering(
            self.primitive.name,
            operand_output_aliases=dict(self.aliases),
            extra_attributes=_partitioning(ctx.avals_in, results, batch_rank)
            if partitioned
            else {},
        )
        attributes = {
            name: np.float64(value) if isinstance(value, float) else np.int64(value)
            for name, value in dict(
                self.attributes(*items, **params), batch_rank=batch_rank
            ).items()
        }
        return lowering(ctx.replace(avals_out=results), *operands, **attributes)[
            : len(ctx.avals_out)
        ]


def _items(operands: Sequence[Any], batch_rank: int) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.shape[batch_rank:], x.dtype) for x in operands]


def _over_batch(function: Function, batch_rank: int) -> Function:
    for _ in range(batch_rank):
        function = jax.vmap(function)
    return function


def _like(aval: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """A type with the mesh and the varying axes of `aval`."""
    sharding = aval.sharding.update(spec=jax.P())
    return aval.update(shape=shape, dtype=np.dtype(dtype), weak_type=False, sharding=sharding)


def _is_static(avals: Sequence[Any]) -> bool:
    return not any(jax.export.is_symbolic_dim(size) for aval in avals for size in aval.shape)


def _partitioning(operands: Any, results: Any, batch_rank: int) -> dict[str, Any]:
    frontend = {"num_batch_dims": ir.StringAttr.get(str(batch_rank))}
    attributes: dict[str, Any] = {"mhlo.frontend_attributes": ir.DictAttr.get(frontend)}
    if _is_static(operands):
        rule = _sharding.batch_sharding_rule(operands, results, batch_rank)
        attributes["sdy.sharding_rule"] = ir.Attribute.parse(rule)
    return attributes


@functools.cache
def _warn_of_missing_cuda() -> None:
    warnings.warn(
        "This jaxops has no CUDA kernels, so its ops run as slower plain JAX on the GPU. "
        + _native.HOW_TO_GET_CUDA,
        stacklevel=1,
    )
