"""Cases for the ops that move data."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jaxops
from bench.case import Case, Function, label, normal

F32, BF16 = np.float32, jnp.bfloat16


def gather(
    rows: int,
    width: int,
    dtype: DTypeLike = F32,
    target: float | None = None,
    *,
    table: int | None = None,
    axis: int = 0,
) -> Case:
    """Permutes the rows, or picks that many from a `table` of some other length."""
    shape = (width, table or rows) if axis else (table or rows, width)

    def make_args(rng: np.random.Generator) -> list[np.ndarray]:
        picks = rng.integers(table, size=rows) if table else rng.permutation(rows)
        return [normal(rng, shape, dtype), picks.astype(np.int32)]

    return Case(
        label("gather", shape, dtype, f"{rows} along axis {axis}" if table else ""),
        make_args,
        ours=lambda x, indices: jaxops.gather(x, indices, axis),
        stock=lambda x, indices: jnp.take(x, indices, axis),
        expert={"clipped": lambda x, indices: jnp.take(x, indices, axis, mode="clip")},
        torch=lambda x, indices: x.index_select(axis, indices),
        floor_bytes=rows * (2 * width * np.dtype(dtype).itemsize + 4),
        target=target,
    )


def expand(
    shape: Sequence[int], times: Sequence[int], dtype: DTypeLike = F32, target: float | None = None
) -> Case:
    return Case(
        label("expand", shape, dtype, "by", "x".join(map(str, times))),
        lambda rng: [normal(rng, shape, dtype)],
        ours=lambda x: jaxops.expand(x, times),
        stock=lambda x: jnp.tile(x, times),
        torch=lambda x: x.repeat(*times),
        floor_bytes=math.prod(shape) * (1 + math.prod(times)) * np.dtype(dtype).itemsize,
        target=target,
    )


def sequence_expand(
    rows: int,
    width: int,
    target: float | None = None,
    *,
    dtype: DTypeLike = F32,
    ragged: bool = False,
    skewed: bool = False,
) -> Case:
    """Repeats are 0 to 8, and ragged sequences have 0 to 8 rows. Skewed ones are nearly all
    unrepeated, with half the result from one long sequence and half from one much repeated."""
    rng = np.random.default_rng(1)
    count = rows // 4 if ragged else rows
    repeats, lengths = rng.integers(0, 9, (2, count), np.int32)
    lengths = lengths if ragged else np.ones_like(repeats)
    if skewed:
        repeats *= rng.random(count) < 0.01
        repeats[count // 3], lengths[count // 3] = 2 * rows, 1
    if skewed and ragged:
        lengths //= 2
        repeats[count // 3], lengths[count // 3] = rows, 2
        repeats[count // 2], lengths[count // 2] = 4, rows // 2
    offsets = np.pad(np.cumsum(lengths, dtype=np.int32), (1, 0))
    total, counts = int(repeats @ lengths), [repeats, offsets] if ragged else [repeats]

    def stock(x: jax.Array, repeats: jax.Array, offsets: jax.Array | None = None) -> jax.Array:
        if offsets is None:
            return jnp.repeat(x, repeats, axis=0, total_repeat_length=total)
        lengths = jnp.diff(offsets)
        sizes = repeats * lengths
        sequence = jnp.repeat(jnp.arange(count), sizes, total_repeat_length=total)
        into = jnp.arange(total) - (jnp.cumsum(sizes) - sizes)[sequence]
        return x[offsets[sequence] + into % lengths[sequence]]

    read = int(lengths[repeats > 0].sum()) if skewed else int(offsets[-1])
    return Case(
        label("sequence_expand", (rows, width), dtype, "ragged" * ragged, "skewed" * skewed),
        lambda rng: [normal(rng, (int(offsets[-1]), width), dtype), *counts],
        ours=lambda x, *counts: jaxops.sequence_expand(x, *counts, total_rows=total),
        stock=stock,
        torch=None
        if ragged
        else lambda x, repeats: x.repeat_interleave(repeats, 0, output_size=total),
        floor_bytes=(read + total) * width * np.dtype(dtype).itemsize + 4 * count * len(counts),
        target=target,
    )


def expanded_offsets(count: int) -> Case:
    repeats, lengths = np.random.default_rng(1).integers(0, 9, (2, count), np.int32)
    total = int(repeats.sum())

    def stock(repeats: jax.Array, offsets: jax.Array) -> jax.Array:
        lengths = jnp.repeat(jnp.diff(offsets), repeats, total_repeat_length=total)
        return jnp.cumulative_sum(lengths, include_initial=True)

    return Case(
        label("expanded_offsets", [count], np.int32),
        lambda rng: [repeats, np.pad(np.cumsum(lengths, dtype=np.int32), (1, 0))],
        ours=functools.partial(jaxops.expanded_offsets, total_sequences=total),
        stock=stock,
        floor_bytes=4 * (2 * count + total),
    )


def transposed(case: Case, target: float | None = None) -> Case:
    """The gradient alone. Its terms are small integers, so every order of adding them agrees."""
    x, *rest = case.make_args(np.random.default_rng(0))
    out = jax.eval_shape(case.stock, x, *rest)
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)

    def pull_back(function: Function, cotangent: jax.Array, *rest: jax.Array) -> Any:
        return jax.vjp(lambda x: function(x, *rest), jnp.zeros_like(like))[1](cotangent)

    return Case(
        f"backward {case.name}",
        lambda rng: [rng.integers(-2, 3, out.shape, np.int8).astype(out.dtype), *rest],
        ours=functools.partial(pull_back, case.ours),
        stock=functools.partial(pull_back, case.stock),
        floor_bytes=(like.size + out.size) * x.itemsize + sum(counts.nbytes for counts in rest),
        target=target,
    )


def targets(gpu: bool) -> list[Case]:
    seed = expand((32, 807, 1), (4, 1, 807), F32, 106 if gpu else None)
    narrow, wide = (2**22, 2**16) if gpu else (2**19, 2**12)
    shapes = [(narrow, 1), (wide, 128)]
    kinds = [(True, False), (False, True), (True, True)]
    uneven = [
        sequence_expand(*shape, ragged=ragged, skewed=skewed)
        for shape in shapes
        for ragged, skewed in kinds
    ]
    uneven += [transposed(case) for case in uneven]
    if not gpu:
        even = sequence_expand(narrow, 1, 4)
        return [gather(4096, 768), seed, transposed(seed), even, transposed(even), *uneven]
    return [
        gather(256, 262144, BF16, 94),
        gather(65536, 768, BF16, 71),
        seed,
        transposed(seed, 114),
        expand((1000, 333), (7, 30), F32, 95),
        sequence_expand(narrow, 1, 60),
        transposed(sequence_expand(narrow, 1), 60),
        sequence_expand(wide, 128, 64),
        transposed(sequence_expand(wide, 128), 66),
        sequence_expand(256, 64, 3.5),
        *uneven,
    ]


def other_calls(gpu: bool) -> list[Case]:
    rows = 16 if gpu else 1
    tiles = [
        expand((2**18 * rows, 1), (1, 3)),
        expand((1, 1000), (1024 * rows, 1)),
        expand((8 * rows, 1, 2**16), (1, 4, 1), BF16),
        expand((5,), (2**18 * rows,)),
    ]
    return [
        *tiles,
        *map(transposed, tiles),
        sequence_expand(2000 * rows, 33).vmapped(),
        transposed(sequence_expand(100, 512)),
        gather(8, 64),
        gather(65536 * rows, 1),
        gather(65536 * rows, 7, BF16),
        gather(32 * rows, 50257, BF16),
        gather(1024 * rows, 512).vmapped(),
        gather(20, 512).differentiated(),
        gather(2048 * rows, 768).differentiated(),
        gather(65536 * rows, 1).differentiated(),
    ]
