"""Helpers that several test files share."""

import json
import math
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import _native
from jaxops._primitive import Op

FLOATS = [np.float32, jnp.bfloat16, np.float16, np.float64]


def all_ops():
    modules = [module for name, module in sys.modules.items() if name.startswith("jaxops.")]
    return {
        x for module in modules for x in vars(module).values() if isinstance(x, Op) and x.attributes
    }


def recorded(source, op):
    """The (args, expect) pairs of one op in tests/data."""

    def decode(value):
        if value.keys() == {"dtype", "shape", "data"}:
            return np.array(value["data"], value["dtype"]).reshape(value["shape"])
        return value

    lines = (Path(__file__).parent / "data" / f"{source}.jsonl").read_text().splitlines()
    cases = [json.loads(line, object_hook=decode) for line in lines]
    pairs = [(case["args"], case["expect"]) for case in cases if case["op"] == op]
    assert pairs, f"no {op} cases in {source}"
    return pairs


def kernels_in(module_text):
    return re.findall(r"custom_call @(jaxops_\w+)", module_text)


def kernel_calls(lowered):
    return kernels_in(lowered.as_text())


def largest_collective(text):
    """The most elements in any collective of a compiled program."""
    types = re.findall(r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute)\(", text)
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(types))
    return max((math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes), default=0)


class Native:
    """Runs a function, and checks that it holds a native kernel. Calls return NumPy results: one
    on a GPU, and one for each instruction set on a CPU."""

    def __init__(self, function):
        self.function = jax.jit(function)
        self.checked = False

    def __call__(self, *args):
        if not self.checked:
            assert kernel_calls(self.function.lower(*args)), "no native kernel was lowered"
            self.checked = True
        if jax.default_backend() != "cpu":
            return [jax.device_get(self.function(*args))]
        chosen, results = _native.cpu.instruction_set(), []
        for name in _native.cpu.instruction_sets():
            _native.cpu.use_instruction_set(name)
            results.append(jax.device_get(self.function(*args)))
        _native.cpu.use_instruction_set(chosen)
        return results


def assert_same_bits(got, want):
    got, want = np.asarray(got), np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if got.tobytes() != want.tobytes():
        np.testing.assert_array_equal(*(np.frombuffer(x.tobytes(), np.uint8) for x in (got, want)))


def patterns(rng, shape):
    """Named float64 arrays that stress a selection along the last axis."""
    normal = 3 * rng.standard_normal(shape)
    position = np.broadcast_to(np.arange(shape[-1]), shape)
    return {
        "random": normal,
        "ties": np.round(normal),
        "constant": np.ones(shape),
        "ascending": np.sort(normal),
        "descending": -np.sort(normal),
        "mostly -inf": np.where(rng.random(shape) < 4 / max(shape[-1], 8), normal, -np.inf),
        "periodic": np.where(position % 64 == 5, 20 + position / max(shape[-1], 1), normal),
    }
