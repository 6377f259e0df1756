"""Cases for top_k, beam_search_step and beam_search_decode."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

import jaxops
from bench.case import Case, Function, label, normal

F32, BF16 = np.float32, jnp.bfloat16
PATTERNS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "": lambda x: x,
    "constant": np.ones_like,
    "ascending": np.sort,
    "descending": lambda x: -np.sort(x),
    "mostly -inf": lambda x: np.where(x > 9, x, -np.inf),
}
# The faster one gives up the order among ties.
TOP_K_FORMS: dict[str, Function] = {
    "stable": lax.top_k,
    "unstable": functools.partial(lax.top_k, is_stable=False),
}


def top_k(
    rows: int,
    n: int,
    k: int,
    dtype: DTypeLike = F32,
    target: float | None = None,
    pattern: str = "",
) -> Case:
    def make_args(rng: np.random.Generator) -> list[np.ndarray]:
        scale = 1000 if np.issubdtype(dtype, np.integer) else 1
        return [(scale * PATTERNS[pattern](normal(rng, (rows, n), F32))).astype(dtype)]

    size = np.dtype(dtype).itemsize
    return Case(
        label("top_k", (rows, n), dtype, f"k={k}", pattern),
        make_args,
        ours=lambda x: jaxops.top_k(x, k),
        stock=lambda x: lax.top_k(x, k),
        expert={"unstable": functools.partial(TOP_K_FORMS["unstable"], k=k)},
        torch=lambda x: x.topk(k),
        floor_bytes=rows * (n * size + k * (size + 4)),
        target=target,
    )


def flat_step(select: Function, logits: jax.Array, scores: jax.Array) -> Any:
    batch, beams, vocab = logits.shape
    totals = jax.nn.log_softmax(logits.astype(F32)) + scores[..., None]
    best, picks = select(totals.reshape(batch, -1), 2 * beams)
    return picks % vocab, best, picks // vocab


def staged_step(select: Function, logits: jax.Array, scores: jax.Array) -> Any:
    """Selects within each beam first, and normalises only the survivors."""
    batch, beams, vocab = logits.shape
    k, logits = 2 * beams, logits.astype(F32)
    best, tokens = select(logits.reshape(-1, vocab), k)
    totals = best.reshape(batch, beams, k) + (scores - jax.nn.logsumexp(logits, -1))[..., None]
    best, picks = select(totals.reshape(batch, -1), k)
    return jnp.take_along_axis(tokens.reshape(batch, -1), picks, 1), best, picks // k


def step(
    batch: int,
    beams: int,
    vocab: int,
    dtype: DTypeLike = F32,
    target: float | None = None,
    pattern: str = "",
) -> Case:
    shape = batch, beams, vocab

    def torch_step(logits: Any, scores: Any) -> Any:
        best, picks = (
            (logits.float().log_softmax(-1) + scores[..., None]).flatten(1).topk(2 * beams)
        )
        return picks % vocab, best, picks // vocab

    forms: dict[str, Function] = {
        f"{form.__name__} {name}": functools.partial(form, select)
        for form in (flat_step, staged_step)
        for name, select in TOP_K_FORMS.items()
    }
    return Case(
        label("beam_search_step", shape, dtype, pattern),
        lambda rng: [
            PATTERNS[pattern](normal(rng, shape, F32)).astype(dtype),
            normal(rng, shape[:2], F32),
        ],
        ours=lambda logits, scores: jaxops.beam_search_step(logits, scores, 2 * beams),
        stock=forms.pop("flat_step stable"),
        expert=forms,
        torch=torch_step,
        floor_bytes=math.prod(shape) * np.dtype(dtype).itemsize,
        answer=lambda result: result[1],
        tolerance=1e-5,
        target=target,
    )


def decode(time: int, batch: int, beams: int, target: float | None = None) -> Case:
    shape = time, batch, beams

    def back(beam: jax.Array, row: Any) -> Any:
        return tuple(jnp.take_along_axis(x, beam, 1) for x in row)

    def scan_back(ids: jax.Array, parents: jax.Array) -> jax.Array:
        last = jnp.broadcast_to(jnp.arange(beams), shape[1:])
        return lax.scan(back, last, (parents, ids), reverse=True)[1]

    return Case(
        label("beam_search_decode", shape, np.int32),
        lambda rng: [rng.integers(0, high, shape, np.int32) for high in (50000, beams)],
        ours=jaxops.beam_search_decode,
        stock=scan_back,
        floor_bytes=12 * math.prod(shape),
        target=target,
    )


def _rows(gpu: bool) -> list[Callable[..., Case]]:
    table: list[tuple[Any, ...]] = [
        (step, 8, 4, 50257, F32, 6),
        (step, 1, 4, 50257, F32, 5),
        (top_k, 32, 50257, 50, F32, 4),
    ]
    if gpu:
        table = [
            (step, 1, 4, 50257, F32, 7),
            (step, 8, 4, 50257, F32, 9),
            (step, 32, 5, 51865, F32, 20),
            (step, 64, 4, 128256, F32, 58),
            (step, 64, 4, 128256, BF16, 36),
            (step, 16, 16, 32128, F32, 24),
            (step, 8, 64, 32128, F32, 50),
            (step, 8, 256, 8192, F32, 80),
            (top_k, 1, 128256, 50, F32, 9),
            (top_k, 64, 128256, 8, F32, 16),
            (top_k, 64, 128256, 50, F32, 20),
            (top_k, 64, 128256, 1024, F32, 40),
            (top_k, 1024, 50257, 50, F32, 90),
            (top_k, 1024, 50257, 50, BF16, 55),
            (top_k, 65536, 256, 8, F32, 50),
            (top_k, 16, 1048576, 100, F32, 38),
        ]
    return [functools.partial(make, *args) for make, *args in table]


def targets(gpu: bool) -> list[Case]:
    return [*(row() for row in _rows(gpu)), decode(256, 32, 4, 10 if gpu else None)]


def hard_patterns(gpu: bool) -> list[Case]:
    cases = [row(pattern=pattern) for row in _rows(gpu) for pattern in PATTERNS]
    return [dataclasses.replace(case, target=None) for case in cases]


def other_calls(gpu: bool) -> list[Case]:
    """Shapes that nothing was tuned for, and calls through vmap and grad."""
    rows = 16 if gpu else 1
    plain = [
        step(3, 2, 1000),
        step(64 * rows, 8, 33),
        step(3 * rows, 6, 250112, BF16),
        step(1, 1024, 8192),
        top_k(1024 * rows, 64, 2),
        top_k(2 * rows, 30000, 10000),
        decode(1000, 4 * rows, 16),
    ]
    moving = [step(2 * rows, 4, 32128), top_k(8 * rows, 32128, 40)]
    return [
        *plain,
        *(case.vmapped() for case in moving),
        *(case.differentiated() for case in moving),
    ]


def top_k_sweep(gpu: bool, seed: int) -> list[Case]:
    rng, cases = np.random.default_rng(seed), []
    most = 25 if gpu else 21
    for _ in range(100):
        n = round(2 ** rng.uniform(3, most - 1))
        rows, k = int(2 ** rng.uniform(0, most - math.log2(n))), round(n ** rng.random())
        cases.append(top_k(rows, n, k, (F32, BF16, np.float16, np.int32)[rng.integers(4)]))
    return cases
