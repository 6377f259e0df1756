"""Checks each case's answer, then times it beside its peers."""

import functools
import importlib.util
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
lazy import torch

from bench import timing
from bench.case import Case


def run(cases: Sequence[Case], with_peers: bool) -> Iterator[dict[str, Any]]:
    # Cases are compiled several at a time, and timed while nothing else runs.
    workers = os.cpu_count() or 1
    for first in range(0, len(cases), workers):
        some = cases[first : first + workers]
        with ThreadPoolExecutor(workers) as pool:
            prepared = list(pool.map(functools.partial(_prepare, with_peers=with_peers), some))
        for case, (args, calls) in zip(some, prepared, strict=True):
            yield _measure(case, args, calls, with_peers)


def _prepare(case: Case, with_peers: bool) -> tuple[Any, dict[str, timing.Call]]:
    host_args = case.make_args(np.random.default_rng(0))
    args = jax.device_put(host_args)
    forms = {"jaxops": case.ours, "stock": case.stock, **(case.expert if with_peers else {})}
    calls: dict[str, timing.Call] = {
        name: functools.partial(jax.jit(form) if case.jitted else form, *args)
        for name, form in forms.items()
    }
    results = {name: call() for name, call in calls.items()}
    got, want = (jax.tree.leaves(case.answer(results[name])) for name in ("jaxops", "stock"))
    for ours, theirs in zip(got, want, strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        if case.tolerance or ours.tobytes() != theirs.tobytes():
            floats = ours.astype(np.float32), theirs.astype(np.float32)
            np.testing.assert_allclose(*floats, case.tolerance, case.tolerance, err_msg=case.name)
    return host_args, calls


def _measure(
    case: Case, args: Any, calls: dict[str, timing.Call], with_peers: bool
) -> dict[str, Any]:
    if not with_peers:
        del calls["stock"]
    elif case.torch and (call := _torch_call(case.torch, args)):
        calls["torch"] = call
    times = timing.compare(calls, on_device=case.jitted)
    ours = times.pop("jaxops")
    return {
        "case": case.name,
        "jaxops": ours,
        "peers": times,
        "speedup": min(times.values()) / ours if times else None,
        "floor": timing.floor_microseconds(case.floor_bytes),
        "target": case.target,
    }


def _torch_call(function: Any, args: Sequence[np.ndarray]) -> timing.Call | None:
    if not importlib.util.find_spec("torch"):
        return None
    device = "cuda" if timing.on_gpu() else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        return None
    # Through bytes, because PyTorch does not know NumPy's bfloat16.
    tensors = [
        torch.from_numpy(x.view(np.uint8)).view(getattr(torch, x.dtype.name)).to(device)
        for x in args
    ]

    def call() -> None:
        function(*tensors)
        if device == "cuda":
            torch.cuda.synchronize()

    return call
