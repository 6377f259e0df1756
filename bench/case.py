"""What a benchmark case declares."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

type Function = Callable[..., Any]


@dataclass(frozen=True)
class Case:
    name: str
    make_args: Callable[[np.random.Generator], Sequence[np.ndarray]]
    ours: Function
    # The obvious JAX, which also gives the answer that `ours` is checked against.
    stock: Function
    # The fewest bytes that the op must read and write.
    floor_bytes: int
    # Faster JAX forms that an expert would try.
    expert: Mapping[str, Function] = field(default_factory=dict)
    torch: Function | None = None
    # The part of a result that all forms agree on, and how closely.
    answer: Function = lambda result: result
    tolerance: float = 0.0
    # Microseconds on an H100, or the speed-up over the best peer on a CPU.
    target: float | None = None
    jitted: bool = True

    def eager(self) -> Case:
        return replace(self._transformed("eager", lambda function: function), jitted=False)

    def vmapped(self, count: int = 3) -> Case:
        def make_args(rng: np.random.Generator) -> list[np.ndarray]:
            runs = [self.make_args(rng) for _ in range(count)]
            return [np.stack(args) for args in zip(*runs, strict=True)]

        mapped = self._transformed("vmap", jax.vmap)
        return replace(mapped, make_args=make_args, floor_bytes=count * self.floor_bytes)

    def differentiated(self) -> Case:
        """The gradient, in the first argument, of half the answer's square."""

        def gradient(function: Function) -> Function:
            def loss(*args: jax.Array) -> jax.Array:
                return jnp.square(jax.tree.leaves(self.answer(function(*args)))[0]).sum() / 2

            return jax.grad(loss)

        return replace(
            self._transformed("loss gradient", gradient),
            answer=lambda result: result,
            tolerance=max(10 * self.tolerance, 1e-5),
            floor_bytes=2 * self.floor_bytes,
        )

    def with_gradient(self) -> Case:
        """The answer, and a given cotangent pulled back to the first argument."""

        def answer(function: Function, *args: Any) -> jax.Array:
            return jax.tree.leaves(self.answer(function(*args)))[0]

        def make_args(rng: np.random.Generator) -> list[np.ndarray]:
            args = self.make_args(rng)
            out = jax.eval_shape(functools.partial(answer, self.stock), *args)
            return [normal(rng, out.shape, out.dtype), *args]

        def both_passes(function: Function) -> Function:
            def run(cotangent: jax.Array, x: jax.Array, *rest: jax.Array) -> Any:
                y, pull_back = jax.vjp(lambda x: answer(function, x, *rest), x)
                return y, *pull_back(cotangent)

            return run

        # XLA adds 16-bit gradients in 16 bits, so only the forward answers can be compared.
        return replace(
            self._transformed("grad", both_passes),
            make_args=make_args,
            answer=lambda result: result[0],
            floor_bytes=2 * self.floor_bytes,
        )

    def _transformed(self, name: str, transform: Callable[[Function], Function]) -> Case:
        return replace(
            self,
            name=f"{name} {self.name}",
            ours=transform(self.ours),
            stock=transform(self.stock),
            expert={form: transform(function) for form, function in self.expert.items()},
            torch=None,
            target=None,
        )


def normal(rng: np.random.Generator, shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    return (3 * rng.standard_normal(shape, np.float32)).astype(dtype)


def label(op: str, shape: Sequence[int], dtype: DTypeLike, *notes: str) -> str:
    return " ".join([op, "x".join(map(str, shape)), np.dtype(dtype).name, *filter(None, notes)])
