"""The benchmarks compare programs that compute the same thing."""

import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

sys.path.append(str(Path(__file__).parents[1]))

from bench import decoders, decoding, search


def test_all_decoders_find_the_same_best_score():
    model = decoders.Model("tiny", 2, 4, 2, 8, 16, 301, gated=True, frames=7)
    work = decoders.Workload(model, batch=2, beams=3, prompt=5, steps=6)
    inputs = decoding.random_inputs(decoders.input_shapes(work, np.float32))
    want = decoders.gather(work, inputs)
    np.testing.assert_allclose(decoders.cached(work, inputs.stacked()), want, 1e-5)
    for form in (decoders.reordered, decoders.masked):
        np.testing.assert_allclose(form(work, inputs), want, 1e-5)


@pytest.mark.parametrize(
    "case",
    [search.constrained(2, 3, 61), search.restricted(2, 5, 61, 500)],
    ids=lambda case: case.name,
)
def test_constrained_searches_agree_with_their_stock_forms(rng, case):
    args = list(map(jnp.asarray, case.make_args(rng)))
    np.testing.assert_allclose(case.ours(*args), case.stock(*args), 1e-5)
