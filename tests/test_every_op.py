"""What is true of every op on one device."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.test_util import check_grads
from op_table import SAMPLES, assert_close, float_results, gradient
from support import all_ops, assert_same_bits, kernel_calls

from jaxops import _lowering, _native

every_op = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
FLOAT_OPS = {name: sample for name, sample in SAMPLES.items() if sample.differentiable}
every_float_op = pytest.mark.parametrize("sample", FLOAT_OPS.values(), ids=FLOAT_OPS)


def stack(trees, axis=0):
    return jax.tree.map(lambda *xs: jnp.asarray(np.stack(xs, axis)), *trees)


def test_the_samples_reach_every_kernel():
    called = set()
    for sample in SAMPLES.values():
        called.update(kernel_calls(jax.jit(sample.function).lower(*sample.args())))
        if sample.differentiable:
            lowered = jax.jit(functools.partial(gradient, sample)).lower(*sample.args())
            called.update(kernel_calls(lowered))
    assert called == {op.primitive.name for op in all_ops()} == set(_native.cpu.handlers())


@every_op
def test_kernel_agrees_with_reference(sample, request):
    got = sample.function(*sample.args())
    request.getfixturevalue("plain_jax")
    assert not kernel_calls(jax.jit(sample.function).lower(*sample.args()))
    assert_close(got, sample.function(*sample.args()))


@every_op
def test_eager_jit_numpy_and_disabled_jit_agree(sample):
    want = jax.jit(sample.function)(*sample.args())
    assert_close(sample.function(*map(np.asarray, sample.args())), want)
    with jax.disable_jit():
        assert_close(sample.function(*sample.args()), want)


@every_op
def test_vmap_over_any_operands_is_one_launch(sample):
    runs = [sample.args(seed) for seed in range(3)]
    launches = len(kernel_calls(jax.jit(sample.function).lower(*runs[0])))
    for axes in itertools.product(*([None, 0, 1][: 2 + bool(x.ndim)] for x in runs[0])):
        if set(axes) == {None} or (len(axes) > 2 and axes.count(1) > 1):
            continue
        columns = list(zip(zip(*runs, strict=True), axes, strict=True))
        args = [xs[0] if axis is None else stack(xs, axis) for xs, axis in columns]
        each = [[xs[0 if axis is None else i] for xs, axis in columns] for i in range(3)]
        mapped = jax.jit(jax.vmap(sample.function, axes))
        assert_close(mapped(*args), stack([sample.function(*run) for run in each]))
        assert len(kernel_calls(mapped.lower(*args))) == launches


@every_op
def test_nested_vmap(sample):
    firsts, rests = (
        [sample.args(seed)[0] for seed in (0, 1)],
        [sample.args(s)[1:] for s in (2, 3, 4)],
    )
    inner = jax.vmap(lambda first, rest: sample.function(first, *rest), (0, None))
    got = jax.vmap(inner, (None, 0), axis_size=3)(stack(firsts), stack(rests))
    assert_close(got, stack([stack([sample.function(x, *rest) for x in firsts]) for rest in rests]))


@every_op
def test_inside_scan_and_while_loop(sample):
    runs = [sample.args(seed) for seed in range(2)]
    want = [sample.function(*run) for run in runs]
    assert_close(lax.map(lambda args: sample.function(*args), stack(runs)), stack(want))

    def body(carry):
        return carry[0] + 1, sample.function(*(x[carry[0]] for x in stack(runs)))

    assert_close(lax.while_loop(lambda carry: carry[0] < 2, body, (0, want[0]))[1], want[1])


@every_op
def test_same_bits_from_many_threads(sample):
    args = sample.args()
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: jax.device_get(sample.function(*args)), range(8))
    for other in others:
        jax.tree.map(assert_same_bits, other, first)


@every_float_op
def test_derivatives_to_second_order(sample, x64):
    args = sample.args()
    function = float_results(sample, args)
    curved = jax.jit(lambda *floats: [jnp.sin(y) for y in function(*floats)])
    check_grads(curved, args[: sample.differentiable], order=2, eps=1e-6)


@every_float_op
def test_gradient_under_remat_and_vmap(sample):
    runs = [sample.args(seed) for seed in range(2)]
    want = [gradient(sample, *run) for run in runs]
    assert_close(jax.vmap(functools.partial(gradient, sample))(*stack(runs)), stack(want))
    function = jax.remat(float_results(sample, runs[0]))
    results, pull_back = jax.vjp(function, *runs[0][: sample.differentiable])
    assert_close(pull_back([jnp.cos(y) for y in results]), want[0])


@every_op
def test_other_platforms_get_the_reference(sample):
    exported = jax.export.export(jax.jit(sample.function), platforms=["tpu"])(*sample.args())
    assert "@jaxops_" not in exported.mlir_module()


def lower_for_cuda(sample):
    return jax.jit(sample.function).trace(*sample.args()).lower(lowering_platforms=("cuda",))


@pytest.mark.skipif(not _native.cuda, reason="built without CUDA")
@every_op
def test_cuda_gets_the_kernel(sample):
    assert kernel_calls(lower_for_cuda(sample))


def test_a_build_without_cuda_warns_once_on_a_gpu(monkeypatch):
    monkeypatch.setattr(_native, "cuda", None)
    _lowering._warn_of_missing_cuda.cache_clear()
    jax.clear_caches()
    with pytest.warns(UserWarning, match="JAXOPS_CUDA=ON") as warned:
        assert not any(kernel_calls(lower_for_cuda(sample)) for sample in SAMPLES.values())
    jax.clear_caches()
    assert len(warned) == 1
