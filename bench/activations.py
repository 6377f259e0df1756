"""Cases for the softmax family and GELU, alone and inside a BERT layer."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
lazy import torch

import jaxops
from bench.case import Case, Function, label, normal

F32, BF16 = np.float32, jnp.bfloat16


def _tolerance(dtype: DTypeLike) -> float:
    return 1e-5 if dtype == F32 else 4e-2


def softmax(
    shape: Sequence[int],
    dtype: DTypeLike = F32,
    target: float | None = None,
    axis: int = -1,
    name: str = "softmax",
) -> Case:
    stock = jax.nn.log_softmax if name == "log_softmax" else jax.nn.softmax
    return Case(
        label(name, shape, dtype, "" if axis == -1 else f"axis={axis}"),
        lambda rng: [normal(rng, shape, dtype)],
        ours=lambda x: getattr(jaxops, name)(x, axis),
        stock=lambda x: stock(-x if name == "softmin" else x, axis),
        torch=(lambda x: x.softmax(axis)) if name == "softmax" else None,
        floor_bytes=2 * math.prod(shape) * np.dtype(dtype).itemsize,
        tolerance=_tolerance(dtype),
        target=target,
    )


def masked_softmax(
    shape: Sequence[int], dtype: DTypeLike = F32, target: float | None = None
) -> Case:
    rows, n = shape

    def torch_softmax(x: Any, length: Any) -> Any:
        masked = torch.arange(n, device=x.device) >= length[:, None]
        return x.masked_fill(masked, -math.inf).softmax(-1)

    return Case(
        label("softmax", shape, dtype, "random length"),
        lambda rng: [normal(rng, shape, dtype), rng.integers(1, n + 1, rows, np.int32)],
        ours=lambda x, length: jaxops.softmax(x, length=length),
        stock=lambda x, length: jax.nn.softmax(x, where=jnp.arange(n) < length[:, None]),
        torch=torch_softmax,
        floor_bytes=3 * rows * n * np.dtype(dtype).itemsize // 2,
        tolerance=_tolerance(dtype),
        target=target,
    )


def gelu(
    shape: Sequence[int],
    dtype: DTypeLike = F32,
    target: float | None = None,
    approximate: bool = False,
    has_bias: bool = False,
) -> Case:
    def torch_gelu(x: Any, *bias: Any) -> Any:
        form = "tanh" if approximate else "none"
        return torch.nn.functional.gelu(sum(bias, x), approximate=form)

    return dataclasses.replace(
        softmax(shape, dtype, target),
        name=label("gelu", shape, dtype, "tanh" * approximate, "bias" * has_bias),
        make_args=lambda rng: [normal(rng, s, dtype) for s in [shape, shape[-1:]][: 1 + has_bias]],
        ours=lambda x, bias=None: jaxops.gelu(x, approximate, bias=bias),
        stock=lambda x, *bias: jax.nn.gelu(sum(bias, x), approximate),
        torch=torch_gelu,
    )


def backward(case: Case) -> Case:
    """The backward pass alone. Softmax's reads its result and GELU's its input, so either way the
    first argument stands in for what the forward pass saved."""
    is_gelu = case.name.startswith("gelu")

    def make_args(rng: np.random.Generator) -> list[np.ndarray]:
        x, *rest = case.make_args(rng)
        return [
            x if is_gelu else np.asarray(case.stock(x, *rest)),
            normal(rng, x.shape, x.dtype),
            *rest,
        ]

    def pull_back(
        function: Function, saved: jax.Array, cotangent: jax.Array, *rest: jax.Array
    ) -> Any:
        y, vjp = jax.vjp(lambda x: function(x, *rest), saved)
        return jax.tree.map(lambda residual: saved if residual is y else residual, vjp)(cotangent)

    def softmax_backward(y: jax.Array, cotangent: jax.Array, *rest: jax.Array) -> Any:
        weighted = y.astype(F32) * cotangent
        return [(weighted - y * weighted.sum(1, keepdims=True)).astype(y.dtype)]

    return dataclasses.replace(
        case,
        name=f"backward {case.name}",
        make_args=make_args,
        ours=functools.partial(pull_back, case.ours),
        stock=functools.partial(pull_back, case.stock) if is_gelu else softmax_backward,
        torch=None,
        floor_bytes=case.floor_bytes * 4 // 3
        if "length" in case.name
        else case.floor_bytes * 3 // 2,
        tolerance=4 * case.tolerance,
        target=None,
    )


def targets(gpu: bool) -> list[Case]:
    cases = [
        gelu((1024, 3072), F32, 2),
        softmax((2048, 1000), F32, 2),
        softmax((32, 50257), F32, 2),
        masked_softmax((4096, 512), F32, 3),
    ]
    if gpu:
        cases = [
            softmax((196608, 128), F32, 70),
            softmax((16384, 4096), BF16, 94),
            softmax((1024, 50257), F32, 150),
            softmax((512, 128256), BF16, 97),
            softmax((256, 262144), F32, 195),
            softmax((4, 151936), F32, 5),
            masked_softmax((65536, 512), BF16, 39),
            masked_softmax((16384, 4096), BF16, 76),
            softmax((64, 1024, 512), F32, 105, axis=1),
            gelu((32768, 3072), F32, 272),
            gelu((32768, 3072), BF16, 142),
        ]
    return [*cases, *map(backward, cases)]


def row_lengths(gpu: bool, seed: int) -> list[Case]:
    size = 2**25 if gpu else 2**21
    lengths = [1, 2, 3, 4, 7, 8, 16, 21, 32, 64, 77, 128, 197, 256, 577, 1024, 2047, 4096, 10007]
    lengths += [32768, 100003, 2**18, 2**19 + 1, 2**20]
    return [softmax((size // n, n), dtype) for n in lengths for dtype in (F32, BF16)]


def other_calls(gpu: bool) -> list[Case]:
    rows = 16 if gpu else 1
    moving = [
        softmax((96 * rows, 3000)),
        masked_softmax((768 * rows, 384)),
        gelu((200 * rows, 1536)),
    ]
    return [
        softmax((8, 100)),
        softmax((1, 32000)),
        softmax((1024 * rows, 1000), F32, axis=0),
        softmax((4 * rows, 21, 16384), BF16, axis=1),
        softmax((64 * rows, 5000, 3), F32, axis=1),
        gelu((4, 3072)),
        *(case.vmapped() for case in moving),
        *(case.differentiated() for case in moving),
    ]
