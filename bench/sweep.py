"""Every public op on seeded random shapes and dtypes, called in each way that users call it."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from bench import activations, movement, search, selection
from bench.case import Case

FLOATS = np.float32, np.float32, jnp.bfloat16, np.float16


class Draw:
    def __init__(self, rng: np.random.Generator, most_elements: int) -> None:
        self.rng = rng
        self.elements = 16 * self.size(most_elements // 16)

    def size(self, most: int) -> int:
        """As likely in each octave."""
        return int((max(most, 1) + 1) ** self.rng.random())

    def shape(self, rank: int) -> tuple[int, ...]:
        return tuple(round(self.elements**share) for share in self.rng.dirichlet([1] * rank))

    def one_of(self, options: Sequence[Any]) -> Any:
        return options[int(self.rng.integers(len(options)))]


def _top_k(draw: Draw) -> Case:
    rows, n = draw.shape(2)
    return selection.top_k(rows, n, draw.size(n), draw.one_of([*FLOATS, np.int32]))


def _search_shape(draw: Draw) -> tuple[int, int, int]:
    beams = draw.size(min(64, math.isqrt(draw.elements // 2)))
    vocab = 2 * beams * draw.size(min(draw.elements // beams, 2**18) // (2 * beams))
    return max(draw.elements // (beams * vocab), 1), beams, vocab + 1


def _step(draw: Draw) -> Case:
    return selection.step(*_search_shape(draw), draw.one_of(FLOATS))


def _search(draw: Draw) -> Case:
    batch, beams, vocab = _search_shape(draw)
    return search.search(min(batch, 256), beams, min(vocab, 32128), steps=draw.size(16))


def _decode(draw: Draw) -> Case:
    time, beams = draw.size(min(draw.elements, 1024)), draw.size(16)
    return selection.decode(time, max(draw.elements // (4 * time * beams), 1), beams)


def _attention(draw: Draw) -> Case:
    size, kv_heads, group = draw.one_of([32, 64, 80, 128, 256]), draw.size(8), draw.size(4)
    length = draw.size(min(draw.elements // size, 8192))
    batch = min(max(draw.elements // (2 * length * size * kv_heads), 1), 256)
    dtype = draw.one_of(FLOATS)
    return search.attention(batch, draw.size(8), kv_heads * group, kv_heads, length, size, dtype)


def _softmax(draw: Draw) -> Case:
    rank, name = draw.one_of([2, 3]), draw.one_of(["softmax", "log_softmax", "softmin"])
    axis = draw.one_of([-1, -1, *range(rank - 1)])
    return activations.softmax(draw.shape(rank), draw.one_of(FLOATS), axis=axis, name=name)


def _masked_softmax(draw: Draw) -> Case:
    return activations.masked_softmax(draw.shape(2), draw.one_of(FLOATS))


def _gelu(draw: Draw) -> Case:
    approximate, has_bias = draw.rng.random(2) < 0.5
    options = {"approximate": bool(approximate), "has_bias": bool(has_bias)}
    return activations.gelu(draw.shape(2), draw.one_of(FLOATS), None, **options)


def _gather(draw: Draw) -> Case:
    rows, width = draw.shape(2)
    dtype, table = draw.one_of(FLOATS), draw.size(4 * rows)
    return movement.gather(rows, width, dtype, table=table, axis=draw.one_of([0, 0, 1]))


def _expand(draw: Draw) -> Case:
    factors = draw.shape(2 * draw.one_of([1, 2, 3]))
    # With no repeats, stock JAX runs no kernel to time.
    times = factors[1::2] if math.prod(factors[1::2]) > 1 else (2,)
    return movement.expand(factors[::2], times, draw.one_of(FLOATS))


def _sequence_expand(draw: Draw) -> Case:
    rows, width = draw.shape(2)
    ragged, dtype = draw.one_of([False, True]), draw.one_of(FLOATS)
    return movement.sequence_expand(8 + rows // 4, width, dtype=dtype, ragged=ragged)


def _expanded_offsets(draw: Draw) -> Case:
    return movement.expanded_offsets(draw.elements // 4)


CALLS: dict[str, Callable[[Case], Case]] = {
    "jit": lambda case: case,
    "vmap": Case.vmapped,
    "eager": Case.eager,
    "grad": Case.with_gradient,
}
# With how many of CALLS, from the first on, apply to each.
OPS = {
    _top_k: 4,
    _step: 4,
    _search: 2,
    _decode: 3,
    _attention: 2,
    _softmax: 4,
    _masked_softmax: 4,
    _gelu: 4,
    _gather: 4,
    _expand: 4,
    _sequence_expand: 4,
    _expanded_offsets: 3,
}


def cases(gpu: bool, seed: int) -> list[Case]:
    rng = np.random.default_rng(seed)
    drawn = [
        call(make(Draw(rng, 2**25 if gpu else 2**23)))
        for make, count in OPS.items()
        for call in itertools.islice(CALLS.values(), count)
        for _ in range(2)
    ]
    return [dataclasses.replace(case, expert={}, torch=None) for case in drawn]


def growth(gpu: bool, seed: int) -> list[Case]:
    """Pairs: a large case, and the same with one size ten times as great."""
    rows = 8 if gpu else 1
    families: list[Callable[[int], Case]] = [
        lambda n: selection.top_k(8 * rows, 128256 * n, 50),
        lambda n: selection.step(8 * rows * n, 4, 50257),
        lambda n: selection.decode(256 * n, 32 * rows, 4),
        lambda n: search.search(rows, 4, 8192, steps=16 * n),
        lambda n: search.attention(rows, 4, 12, 12, 1500 * n, 64, np.float32),
        lambda n: activations.softmax((32 * rows, 50257 * n)),
        lambda n: activations.gelu((512 * rows * n, 3072)),
        lambda n: movement.gather(2048 * rows * n, 768),
        lambda n: movement.expand((1000, 333), (rows * n, 5)),
        lambda n: movement.sequence_expand(2**18 * rows * n, 1),
    ]
    return [family(n) for family in families for n in (1, 10)]
