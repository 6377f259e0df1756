"""Cases for the ops that move data."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jaxops
from bench.case import Case, label, normal

F32, BF16 = np.float32, jnp.bfloat16


def gather(rows: int, width: int, dtype: DTypeLike = F32, target: float | None = None) -> Case:
    def torch_gather(x: Any, indices: Any) -> Any:
        return x.index_select(0, indices)

    return Case(
        label("gather", (rows, width), dtype),
        lambda rng: [normal(rng, (rows, width), dtype), rng.permutation(rows).astype(np.int32)],
        ours=jaxops.gather,
        stock=lambda x, indices: jnp.take(x, indices, axis=0),
        expert={"clipped": lambda x, indices: x[indices]},
        torch=torch_gather,
        floor_bytes=rows * (2 * width * np.dtype(dtype).itemsize + 4),
        target=target,
    )


def targets(gpu: bool) -> list[Case]:
    if gpu:
        return [gather(256, 262144, BF16, 94), gather(65536, 768, BF16, 71)]
    return [gather(4096, 768)]


def other_calls(gpu: bool) -> list[Case]:
    rows = 16 if gpu else 1
    return [
        gather(8, 64),
        gather(65536 * rows, 1),
        gather(65536 * rows, 7, BF16),
        gather(32 * rows, 50257, BF16),
        gather(1024 * rows, 512).vmapped(),
        gather(20, 512).differentiated(),
        gather(2048 * rows, 768).differentiated(),
        gather(65536 * rows, 1).differentiated(),
    ]
