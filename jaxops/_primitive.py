"""Turns one declaration of an op into a JAX primitive.

Only this file and `_lowering` use JAX's interpreters.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, xla

from jaxops import _lowering, _sharding
from jaxops._sharding import Function, Shards
from jaxops._signature import Signature, items_of, type_like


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
    # The integers and floats that the handler reads. Sizes come from its buffers. None for plain
    # JAX with no handler, which is declared for the sake of batching and sharding.
    attributes: Callable[..., Mapping[str, int | float]] | None
    # Of the sizes that this sees, only that of an axis named "item" can be symbolic.
    cuda_workspace_bytes: Callable[..., int] | None = None
    has_kernel: Callable[..., bool] = lambda *operands, **params: True
    has_cuda_kernel: Callable[..., bool] = lambda *operands, **params: True
    # Operands from this one on are broadcast: any of their axes may have size 1.
    first_broadcast: int | None = None
    # From operand to the result that may overwrite it.
    aliases: Mapping[int, int] = field(default_factory=dict)
    # False if a large operand is shared along an independent axis. XLA's partitioner would cut it,
    # so it would have to be broadcast first. This one sees the operands' batch axes too.
    auto_partitionable: Callable[..., bool] = lambda *operands, **params: True
    # Whether to wait for the partitioner's shards, at the price of a callback while compiling.
    follows_partitioner: bool = False
    # An axis that the op works along but that may stay sharded, and the op's form for when it is:
    # `function(shards, *operands, **params)`, whose results are the same on all those shards.
    split: tuple[str, Function] | None = None

    def __post_init__(self) -> None:
        self.primitive = primitive = Primitive(f"jaxops_{self.name}")
        primitive.multiple_results = True
        primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(self._abstract_eval)
        self.define_batching(self.batch_in_front)
        _lowering.register(self)

    def __call__(
        self, *operands: Any, batch_rank: int = 0, shards: Shards | None = None, **params: Any
    ) -> Sequence[jax.Array]:
        """`shards` says that the split axis is divided over manual mesh axes."""
        bind = functools.partial(self.primitive.bind, batch_rank=batch_rank, **params)
        across: Function = functools.partial(self._across_shards, batch_rank=batch_rank, **params)
        if shards:
            return across(shards, *operands)
        signature = self.batched_signature(operands, batch_rank, params)
        split = (self.split[0], across) if self.split else None
        return _sharding.call_on_shards(bind, signature, operands, split)

    def broadcasts(self, operand: int) -> bool:
        return self.first_broadcast is not None and operand >= self.first_broadcast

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
            x[None]
            if dim is None and self.broadcasts(i)
            else batching.bdim_at_front(x, dim, mapped.size, mapped.explicit_mesh_axis)
            for i, (x, dim) in enumerate(zip(operands, dims, strict=True))
        ]
        return self(*operands, batch_rank=batch_rank + 1, **params), 0

    def define_jvp(self, rule: Callable[..., Sequence[Any]]) -> None:
        """`rule(results, operands, tangents, **params)` sees batch axes too, and None for a zero
        tangent. It returns the results' tangents."""

        def jvp(primals: Any, tangents: Any, **params: Any) -> Any:
            results = self(*primals, **params)
            given = [None if type(tangent) is ad.Zero else tangent for tangent in tangents]
            return results, [
                ad.Zero(jax.typeof(y).to_tangent_aval()) if dy.dtype == jax.dtypes.float0 else dy
                for y, dy in zip(results, rule(results, primals, given, **params), strict=True)
            ]

        ad.primitive_jvps[self.primitive] = jvp

    def differentiate_as(self, recompute: Function) -> None:
        """For ops that select: `recompute(results, *operands, **params)` gives one item's results
        again in differentiable JAX, with the selection held fixed."""

        def rule(
            results: Any, operands: Any, tangents: Any, *, batch_rank: int, **params: Any
        ) -> Any:
            batched = _over_batch(functools.partial(recompute, **params), batch_rank)
            return _jvp(functools.partial(batched, results), operands, tangents)

        self.define_jvp(rule)

    def define_linear(self, transpose: Callable[..., jax.Array], **tangent_params: Any) -> None:
        """For an op with one result that is linear in its first operand. Derivatives in any other
        float operand come from the reference.

        `transpose(cotangent, first_operand_type, *other_operands, **params)` sees batch axes too.
        `tangent_params` replace the call's own when the op is applied to a tangent.
        """

        def jvp(results: Any, operands: Any, tangents: Any, **params: Any) -> Any:
            terms: list[jax.Array] = []
            if tangents[0] is not None:
                terms += self(tangents[0], *operands[1:], **params | tangent_params)
            if any(tangent is not None for tangent in tangents[1:]):
                reference = functools.partial(self.batched_reference, **params)
                terms += _jvp(reference, operands, [None, *tangents[1:]])
            return [functools.reduce(jnp.add, terms)]

        def rule(cotangents: Any, first: Any, *others: Any, **params: Any) -> list[Any]:
            (cotangent,) = cotangents
            if type(cotangent) is ad.Zero:
                return [None] * (1 + len(others))
            return [transpose(cotangent, first.aval, *others, **params), *[None] * len(others)]

        self.define_jvp(jvp)
        ad.primitive_transposes[self.primitive] = rule

    def batched_signature(self, operands: Any, batch_rank: int, params: Any) -> Signature:
        return self.signature(*items_of(operands, batch_rank), **params).batched(batch_rank)

    def _abstract_eval(self, *avals: Any, batch_rank: int, **params: Any) -> list[Any]:
        signature = self.batched_signature(avals, batch_rank, params)
        sizes = signature.sizes(avals)
        return [
            type_like(avals[0], tuple(sizes[axis] for axis in axes), dtype)
            for axes, dtype in zip(signature.results, signature.dtypes, strict=True)
        ]

    def batched_reference(self, *operands: Any, batch_rank: int, **params: Any) -> Any:
        batch = operands[0].shape[:batch_rank]
        operands = tuple(jnp.broadcast_to(x, batch + x.shape[batch_rank:]) for x in operands)
        return _over_batch(functools.partial(self.reference, **params), batch_rank)(*operands)

    def _across_shards(self, shards: Shards, *operands: Any, batch_rank: int, **params: Any) -> Any:
        assert self.split
        across = functools.partial(self.split[1], shards, **params)
        return _over_batch(across, batch_rank)(*operands)


def _over_batch(function: Function, batch_rank: int) -> Function:
    for _ in range(batch_rank):
        function = jax.vmap(function)
    return function


def _jvp(function: Function, operands: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    moving = [i for i, tangent in enumerate(tangents) if tangent is not None]

    def of_moving(*values: jax.Array) -> list[jax.Array]:
        return list(
            function(*(dict(enumerate(operands)) | dict(zip(moving, values, strict=True))).values())
        )

    return jax.jvp(of_moving, [operands[i] for i in moving], [tangents[i] for i in moving])[1]
