"""`jax.export`. Run as a script, this writes to its argument a program for tests/data."""

import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from op_table import SAMPLES, TREE, assert_close, gradient, search
from support import all_ops, kernel_calls, kernels_in

import jaxops
from jaxops import _native

STORED = sorted((Path(__file__).parent / "data").glob("*.exported"))
PLATFORMS = ["cpu", "cuda"] if _native.cuda else ["cpu"]
every_op = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)


def serialized(function, *args, **options):
    checks = jaxops.export_allowlist()
    return jax.export.export(jax.jit(function), disabled_checks=checks, **options)(
        *args
    ).serialize()


def load(path):
    return jax.export.deserialize(bytearray(path.read_bytes()))


def with_symbolic_batch(sample, **options):
    (batch,) = jax.export.symbolic_shape("batch")
    types = []
    for x, axis in zip(sample.args(), sample.in_axes, strict=True):
        shape = [batch if i == axis else size for i, size in enumerate(x.shape)]
        types.append(jax.ShapeDtypeStruct(shape, x.dtype))
    return jax.export.deserialize(serialized(sample.function, *types, **options))


def kernels(*exported):
    return {name for x in exported for name in kernels_in(x.mlir_module())}


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("name", SAMPLES)
def test_a_symbolic_batch_keeps_the_kernels(name, platform):
    sample = SAMPLES[name]
    want = set(kernel_calls(jax.jit(sample.function).lower(*sample.args())))
    # Their workspace depends on that axis.
    if platform == "cuda" and name in ("log_softmax, inner batch", "sequence_expand, sharded rows"):
        want = set()
    assert kernels(with_symbolic_batch(sample, platforms=[platform])) == want


@every_op
def test_round_trip_with_a_symbolic_batch(sample):
    args, loaded = sample.args(), with_symbolic_batch(sample)
    fewer = [
        x if axis is None else x.take(jnp.arange(3), axis)
        for x, axis in zip(args, sample.in_axes, strict=True)
    ]
    for given in (args, fewer):
        assert_close(loaded.call(*given), sample.function(*given))


@pytest.mark.parametrize(
    "rules", [{}, {"no_repeat_ngram_size": 2, "repetition_penalty": 2}], ids=str
)
def test_a_symbolic_prompt_length(rng, rules):
    function = functools.partial(search, jnp.float32(rng.normal(size=(2, 7))), **rules)
    prompts = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, length"), np.int32)
    loaded = jax.export.deserialize(serialized(function, prompts, platforms=PLATFORMS))
    for length in (1, 9):
        prompt = rng.integers(7, size=(2, length), dtype=np.int32)
        assert_close(loaded.call(prompt), function(prompt))
    with pytest.raises(ValueError, match="min_new_tokens needs a prompt of static length"):
        serialized(functools.partial(function, min_new_tokens=2), prompts)


def test_caches_and_trees_can_be_arguments_and_results():
    def function(cache, tree):
        rows = jnp.ones((1, 2, 8))
        found = search(jnp.ones((1, 7)), jnp.array([[2]]), allowed=tree)
        return jaxops.decode_attention(rows, cache, rows, rows), found

    args = jaxops.kv_cache(*np.ones((2, 1, 3, 2, 8), np.float32), capacity=2), TREE
    assert_close(jax.export.deserialize(serialized(function, *args)).call(*args), function(*args))


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_a_stored_program_gives_its_stored_answers(path):
    assert_close(*load(path).call())


def test_the_stored_programs_hold_every_custom_call():
    assert kernels(*map(load, STORED)) == set(_native.cpu.handlers())


def program_with_its_answers():
    def results():
        samples = SAMPLES.values()
        forward = [sample.function(*sample.args()) for sample in samples]
        return forward, [gradient(x, *x.args()) for x in samples if x.differentiable]

    with pytest.MonkeyPatch.context() as patch:
        for op in all_ops():
            patch.setattr(op, "has_kernel", lambda *operands, **params: False)
        answers = jax.device_get(results())
    jax.clear_caches()
    # Source locations would put local paths in the file.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    return serialized(lambda: (results(), answers), platforms=["cpu", "cuda"])


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(program_with_its_answers())
