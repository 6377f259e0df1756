"""Every op keeps its batch sharded, on virtual CPU devices."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from op_table import SAMPLES, assert_close, gradient

every_op = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
MESHES = {
    "auto": (AxisType.Auto, AxisType.Auto),
    "explicit": (AxisType.Explicit, AxisType.Explicit),
    "mixed": (AxisType.Explicit, AxisType.Auto),
}


def make_mesh(kind):
    return jax.make_mesh((4, 2), ("data", "model"), MESHES[kind], devices=jax.devices("cpu"))


def spec(axis):
    return jax.P() if axis is None else jax.P(*[None] * axis, "data")


def shard(mesh, args, axes):
    shardings = [jax.NamedSharding(mesh, spec(axis)) for axis in axes]
    return jax.device_put(list(map(np.asarray, args)), shardings)


def compile_and_run(function, args):
    """Returns the results, the program's collectives, and whether it holds a native kernel."""
    compiled = jax.jit(function).lower(*args).compile()
    text = compiled.as_text()
    collectives = set(re.findall(r" (all-gather|all-reduce|all-to-all|collective-permute)", text))
    return compiled(*args), collectives, 'custom_call_target="jaxops_' in text


def assert_sharded(results, axis):
    for y in jax.tree.leaves(results):
        assert y.sharding.shard_shape(y.shape)[axis] == y.shape[axis] // 4


@every_op
@pytest.mark.parametrize("kind", MESHES)
def test_batch_stays_sharded(sample, kind):
    want, mesh = sample.function(*sample.args()), make_mesh(kind)
    args = shard(mesh, sample.args(), sample.in_axes)
    with jax.set_mesh(mesh):
        got, collectives, native = compile_and_run(sample.function, args)
    assert_close(got, want)
    assert_sharded(got, sample.out_axis)
    assert collectives <= sample.collectives
    assert native == (kind in sample.native_on)


@every_op
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_eager_call_outside_a_mesh_context(sample, kind):
    got = sample.function(*shard(make_mesh(kind), sample.args(), sample.in_axes))
    assert_close(got, sample.function(*sample.args()))
    assert_sharded(got, sample.out_axis)


def manual(sample, mesh):
    in_specs = tuple(map(spec, sample.in_axes))
    return jax.shard_map(
        sample.function, mesh=mesh, in_specs=in_specs, out_specs=spec(sample.out_axis)
    )


@every_op
def test_shard_map(sample):
    mesh = make_mesh("auto")
    args = shard(mesh, sample.args(), sample.in_axes)
    got, collectives, native = compile_and_run(manual(sample, mesh), args)
    assert_close(got, sample.function(*sample.args()))
    assert native and not collectives


@pytest.mark.parametrize("kind", ["explicit", "mixed", "manual"])
def test_references_keep_their_answers_when_sharded(kind, plain_jax):
    mesh = make_mesh("auto" if kind == "manual" else kind)
    for sample in SAMPLES.values():
        function = manual(sample, mesh) if kind == "manual" else sample.function
        got = jax.jit(function)(*shard(mesh, sample.args(), sample.in_axes))
        assert_close(got, sample.function(*sample.args()))


@every_op
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_vmap_over_a_sharded_axis(sample, kind):
    stacked = [np.stack(xs) for xs in zip(*map(sample.args, range(4)), strict=True)]
    mapped, mesh = jax.vmap(sample.function), make_mesh(kind)
    args = shard(mesh, stacked, [0] * len(stacked))
    with jax.set_mesh(mesh):
        got, collectives, _ = compile_and_run(mapped, args)
    assert_close(got, mapped(*stacked))
    assert_sharded(got, 0)
    assert collectives <= sample.collectives
    if sample.differentiable:
        gradients = jax.vmap(functools.partial(gradient, sample))
        with jax.set_mesh(mesh):
            got, collectives, _ = compile_and_run(gradients, args)
        assert_close(got, gradients(*stacked))
        assert not collectives


@every_op
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_sharding_any_other_axis_changes_no_answer(sample, kind):
    args, mesh = sample.args(), make_mesh(kind)
    want = sample.function(*args)
    for axis in range(args[0].ndim):
        if axis != sample.in_axes[0] and args[0].shape[axis] % 2 == 0:
            first = jax.device_put(args[0], jax.NamedSharding(mesh, jax.P(*[None] * axis, "model")))
            assert_close(sample.function(first, *map(np.asarray, args[1:])), want)


@every_op
def test_uneven_shards(sample):
    mesh = make_mesh("auto")

    def on_seven_items(constrain, *args):
        pairs = zip(args, sample.in_axes, strict=True)
        return sample.function(
            *(
                x if a is None else constrain(jax.lax.slice_in_dim(x, 0, 7, axis=a), a)
                for x, a in pairs
            )
        )

    def constrain(x, axis):
        return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, spec(axis)))

    args = shard(mesh, sample.args(), sample.in_axes)
    got = jax.jit(functools.partial(on_seven_items, constrain))(*args)
    assert_close(got, on_seven_items(lambda x, axis: x, *sample.args()))


@pytest.mark.parametrize("name", [name for name in SAMPLES if SAMPLES[name].differentiable])
@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
def test_gradient_needs_no_all_gather(name, kind):
    sample, mesh = SAMPLES[name], make_mesh("auto" if kind == "manual" else kind)
    want, args = gradient(sample, *sample.args()), shard(mesh, sample.args(), sample.in_axes)
    if kind == "manual":
        sample = dataclasses.replace(sample, function=manual(sample, mesh))
    with jax.set_mesh(mesh):
        got, collectives, _ = compile_and_run(functools.partial(gradient, sample), args)
    assert_close(got, want)
    assert collectives <= {"all-reduce"}
