"""Median time of one call: the sum of its kernels on a GPU, and wall time on a CPU."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
lazy from jax.experimental.mosaic.gpu import profiler

type Call = Callable[[], Any]


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def compare(calls: Mapping[str, Call], on_device: bool = True) -> dict[str, float]:
    """Microseconds for each call."""
    if on_gpu() and on_device:
        return {name: sum(us for _, us in kernel_times(call)) for name, call in calls.items()}
    return best_in_turns(calls, wall_microseconds, rounds=3)


def best_in_turns(
    calls: Mapping[str, Call], measure: Callable[[Call], float], rounds: int
) -> dict[str, float]:
    """The calls take turns, so that a slow spell of the machine does not fall on one of them."""
    measured = [{name: measure(call) for name, call in calls.items()} for _ in range(rounds)]
    return {name: min(times[name] for times in measured) for name in calls}


def _seconds(call: Call) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def best_seconds(call: Call, runs: int) -> float:
    """For calls that are too long to repeat many times."""
    return min(_seconds(call) for _ in range(runs))


def wall_microseconds(call: Call) -> float:
    if not on_gpu():
        # Lets the last contender's threads stop spinning.
        time.sleep(0.02)
    times: list[float] = []
    end = time.perf_counter() + (0.01 if on_gpu() else 0.1)
    while len(times) < 3 or time.perf_counter() < end:
        times.append(_seconds(call))
    return statistics.median(times[len(times) // 4 :]) * 1e6


class _AlreadyCompiled:
    """Looks jitted, so that the profiler calls it as it is. CUPTI sees PyTorch's kernels too."""

    trace = lower = staticmethod(lambda: None)

    def __init__(self, call: Call) -> None:
        self.call = call

    def __call__(self) -> None:
        jax.block_until_ready(self.call())


def kernel_times(call: Call) -> list[tuple[str, float]]:
    """Each kernel's name and median microseconds, with a warm cache."""
    measure = profiler.Cupti(finalize=False).measure
    _, runs = measure(_AlreadyCompiled(call), aggregate=False, iterations=9)()
    launches = zip(*runs or [], strict=True)
    return [(each[0][0], statistics.median(ms for _, ms in each) * 1e3) for each in launches]


def floor_microseconds(moved_bytes: int) -> float:
    """At a large copy's rate on a GPU. On a CPU, whose caches matter, a copy of that size."""
    if on_gpu():
        return _copy_microseconds(2**31) * moved_bytes / 2**31
    return _copy_microseconds(moved_bytes)


@functools.cache
def _copy_microseconds(moved_bytes: int) -> float:
    copy = functools.partial(jax.jit(jnp.negative), jnp.ones(moved_bytes // 8))
    return compare({"copy": copy})["copy"]
