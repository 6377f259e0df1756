"""What the example models share."""

import jax
from jax import lax

type Weights = dict[str, jax.Array]


def product(weight: jax.Array, x: jax.Array) -> jax.Array:
    """`x @ weight.T`. For a step's few rows, a CPU is faster with the weight on the left."""
    if x.ndim != 2 or jax.default_backend() != "cpu":
        return x @ weight.T
    # Without the barrier, XLA would swap the operands back.
    return lax.optimization_barrier(weight @ x.T).T
