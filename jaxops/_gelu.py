"""gelu."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxops import _checks
from jaxops._primitive import Op
from jaxops._signature import Signature


def gelu(x: ArrayLike, approximate: bool = False, *, bias: ArrayLike | None = None) -> jax.Array:
    """`gelu(x + bias)`, accurate in the negative tail too.

    The default is the erf form, as in PyTorch and Paddle. `jax.nn.gelu` defaults to the tanh form,
    which is `approximate=True` here. `bias` is a vector along the last axis.
    """
    return _gelu(
        _checks.array("x", x),
        bias if bias is None else _checks.array("bias", bias),
        _checks.static_bool("approximate", approximate),
    )


@functools.partial(jax.jit, static_argnums=2)
def _gelu(x: jax.Array, bias: jax.Array | None, approximate: bool) -> jax.Array:
    # As in jax.nn, integers become floats.
    x = _checks.numbers("x", x)
    biases = []
    if bias is not None:
        bias = _checks.shaped(
            "bias", _checks.numbers("bias", bias), x.shape[-1:], "the last axis of x"
        )
        biases.append(jnp.expand_dims(bias, tuple(range(max(x.ndim, 1) - bias.ndim))))
    dtype = jnp.result_type(x, *biases, float)
    operands = [a.astype(dtype) for a in (jnp.atleast_1d(x), *biases)]
    (y,) = gelu_op(*operands, batch_rank=operands[0].ndim - 1, approximate=approximate)
    return y if x.ndim else y[0]


def _signature(*operands: Any, approximate: bool) -> Signature:
    return Signature([("n",)] * len(operands), [("n",)], [operands[0].dtype], independent=["n"])


def _gate_and_density(x: jax.Array, biases: Sequence[jax.Array], approximate: bool) -> Any:
    """x + bias, the same kept finite, the gate there, and the gate's slope."""
    x = functools.reduce(jnp.add, (a.astype(_checks.real_dtype(x.dtype)) for a in (x, *biases)))
    finite = jnp.clip(x, -40, 40)
    if approximate:
        rate = 2 * math.sqrt(2 / math.pi)
        u = rate * finite * (1 + 0.044715 * finite**2)
        gate = jax.nn.sigmoid(u)
        return x, finite, gate, gate * jax.nn.sigmoid(-u) * rate * (1 + 3 * 0.044715 * finite**2)
    gate = lax.erfc(-finite / math.sqrt(2)) / 2
    return x, finite, gate, jnp.exp(-(finite**2) / 2) / math.sqrt(2 * math.pi)


def _reference(x: jax.Array, *bias: jax.Array, approximate: bool) -> Sequence[jax.Array]:
    wide, finite, gate, _ = _gate_and_density(x, bias, approximate)
    return [(jnp.where(wide < 0, finite, wide) * gate).astype(x.dtype)]


def _tangent_reference(
    dx: jax.Array, x: jax.Array, *bias: jax.Array, approximate: bool
) -> Sequence[jax.Array]:
    _, finite, gate, density = _gate_and_density(x, bias, approximate)
    return [(dx.astype(gate.dtype) * (gate + finite * density)).astype(x.dtype)]


def _declare(name: str, reference: Any, arrays: int) -> Op:
    return Op(
        name,
        _signature,
        reference,
        attributes=lambda *operands, **params: params,
        first_broadcast=arrays,
        auto_partitionable=lambda *operands, **params: len(operands) == arrays,
    )


gelu_op = _declare("gelu", _reference, 1)
tangent_op = _declare("gelu_tangent", _tangent_reference, 2)


def _jvp(results: Any, operands: Any, tangents: Any, **params: Any) -> Any:
    moving = [jnp.broadcast_to(t, operands[0].shape) for t in tangents if t is not None]
    return tangent_op(functools.reduce(jnp.add, moving), *operands, **params)


gelu_op.define_jvp(_jvp)
tangent_op.define_linear(
    lambda cotangent, dx, *rest, **params: tangent_op(cotangent, *rest, **params)[0]
)
