import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from support import FLOATS, Native, patterns, recorded

import jaxops
from jaxops import _native

# (batch, beams, vocab, k)
SHAPES = [
    *[
        (2, 1, 1, 1),
        (3, 2, 5, 10),
        (40, 3, 31, 6),
        (67, 8, 20, 16),
        (5, 7, 23, 14),
        (1001, 3, 7, 5),
        (300, 16, 2, 32),
        (2, 4, 1000, 8),
        (2, 4, 2049, 1),
        (1, 1, 9001, 2),
    ],
    *[(2, 4, 50257, 8), (2, 5, 4096, 15), (1, 16, 8191, 32), (2, 256, 515, 512)],
    *[(1, 1024, 130, 2048), (1, 2, 9000, 9000), (1, 7000, 3, 5), (1, 64, 70001, 4)],
]


def native(k, **options):
    return Native(lambda x, s, f=None: jaxops.beam_search_step(x, s, k, finished=f, **options))


def check(run, logits, scores, k, finished=None, **options):
    """Rounding may swap near ties, so the order is checked on the scores that came back."""
    totals, tie_logits = oracles.candidate_scores(logits, scores, finished, **options)
    _, want, _ = oracles.beam_search_step(logits, scores, k, finished=finished, **options)
    real = np.float64 if logits.dtype == np.float64 else np.float32
    close = {"rtol": 4 * np.finfo(real).eps, "atol": 32 * np.finfo(real).eps}
    item = np.arange(len(logits))[:, None]
    for ids, got, parents in run(logits, scores, finished):
        assert (ids.dtype, got.dtype, parents.dtype) == (np.int32, real, np.int32)
        assert (ids >= 0).all() and (parents >= 0).all()
        np.testing.assert_allclose(got, want, **close)
        np.testing.assert_allclose(got, totals[item, parents, ids], **close)
        order = np.lexsort((ids, -tie_logits[item, parents, ids], parents, -got))
        assert (order == np.arange(k)).all()
        assert all(len(set(row)) == k for row in parents * logits.shape[-1] + ids)


def check_exactly(run, logits, scores, k, finished=None, **options):
    want_ids, _, want_parents = oracles.beam_search_step(
        logits, scores, k, finished=finished, **options
    )
    for got in run(logits, scores, finished):
        np.testing.assert_array_equal(got.parent_idx, want_parents)
        np.testing.assert_array_equal(got.ids, want_ids)


@pytest.mark.parametrize(("args", "expect"), recorded("paddle", "beam_search_step"))
def test_paddle_cases(args, expect):
    got = jaxops.beam_search_step(**args)
    np.testing.assert_array_equal(got.ids, expect["ids"])
    np.testing.assert_array_equal(got.parent_idx, expect["parent_idx"])
    np.testing.assert_allclose(got.scores, expect["scores"], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("batch", "beams", "vocab", "k"), SHAPES)
def test_hard_logits(rng, batch, beams, vocab, k):
    run, scores = native(k), rng.standard_normal((batch, beams), np.float32)
    for name, logits in patterns(rng, (batch, beams, vocab)).items():
        if beams * vocab < 10**6 or name in ("random", "constant"):
            check(run, logits.astype(np.float32), scores, k)


@pytest.mark.parametrize(("batch", "beams", "vocab", "k"), SHAPES[:-1])
def test_ties_finished_and_dead_beams_in_exact_arithmetic(rng, batch, beams, vocab, k):
    options = {"end_id": vocab // 2, "normalize": False}
    run = native(k, **options)
    for logits in patterns(rng, (batch, beams, vocab)).values():
        scores = rng.choice(np.float32([0, -1, -2, -np.inf]), (batch, beams))
        finished = rng.random((batch, beams)) < 0.3
        check_exactly(run, np.round(logits - 8).astype(np.float32), scores, k, finished, **options)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("vocab", [7, 300, 12345])
def test_dtypes(rng, x64, dtype, vocab):
    logits = (3 * rng.standard_normal((3, 4, vocab))).astype(dtype)
    scores, finished = rng.standard_normal((3, 4), np.float32), rng.random((3, 4)) < 0.3
    check(native(8, end_id=2), logits, scores, 8, finished, end_id=2)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_equal_beams_tie_whatever_their_alignment(rng, dtype):
    logits = np.tile(rng.standard_normal(20011).astype(dtype), (3, 8, 1))
    for got in native(16)(logits, np.zeros((3, 8), np.float32), None):
        np.testing.assert_array_equal(got.parent_idx, np.tile(np.arange(8), (3, 2)))
        assert (got.scores == got.scores[0]).all()


@pytest.mark.parametrize("vocab", [9, 9001])
def test_an_item_has_the_same_bits_in_any_batch(rng, vocab):
    logits, scores = rng.standard_normal((70, 2, vocab), np.float32), np.zeros((70, 2), np.float32)
    alone = jaxops.beam_search_step(logits[33], scores[33])
    np.testing.assert_array_equal(jaxops.beam_search_step(logits, scores).scores[33], alone.scores)


@pytest.mark.parametrize("score", [-1e30, -np.inf])
@pytest.mark.parametrize("vocab", [50, 20011])
def test_scores_that_swallow_the_logits_still_order_by_logit(rng, score, vocab):
    logits = rng.standard_normal((2, 3, vocab), np.float32)
    check_exactly(native(6), logits, np.full((2, 3), score, np.float32), 6)


@pytest.mark.parametrize("scale", [1e4, 1e30])
def test_huge_logits(rng, scale):
    logits = (scale * rng.standard_normal((2, 3, 9001))).astype(np.float32)
    check(native(6), logits, rng.standard_normal((2, 3), np.float32), 6)


def check_non_finite(rng, run, vocab):
    logits, scores = rng.standard_normal((5, 3, vocab), np.float32), np.zeros((5, 3), np.float32)
    finished = np.zeros((5, 3), bool)
    logits[0, 2, vocab - 1] = -np.nan
    logits[1] = -np.inf
    logits[2, 0], scores[2, 0] = np.nan, -np.inf
    logits[3, 1], finished[3, 1] = np.nan, True
    for got in run(logits, scores, finished):
        assert np.isnan(got.scores[0, 0]) and got.parent_idx[0, 0] == 2
        assert (got.scores[1] == -np.inf).all()
        assert np.isfinite(got.scores[2:]).all()
        assert ((got.ids >= 0) & (got.ids < vocab)).all()
        assert ((got.parent_idx >= 0) & (got.parent_idx < 3)).all()


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("vocab", [9, 20011])
def test_nan_shows_only_in_a_live_beams_item(rng, vocab, normalize):
    check_non_finite(rng, native(6, end_id=1, normalize=normalize), vocab)


def test_reference_on_ties_and_non_finite_values(rng, plain_jax):
    def run(normalize):
        options = {"end_id": 1, "normalize": normalize}
        return lambda x, s, f: [jaxops.beam_search_step(x, s, 6, finished=f, **options)]

    check_non_finite(rng, run(True), 9)
    logits = np.round(rng.standard_normal((50, 3, 4), np.float32))
    scores = rng.choice(np.float32([0, -1, -np.inf]), (50, 3))
    check_exactly(
        run(False), logits, scores, 6, rng.random((50, 3)) < 0.3, end_id=1, normalize=False
    )


@pytest.mark.parametrize(("shape", "k"), [((0, 2, 5), 2), ((3, 2, 5), 0), ((3, 0, 5), 0)])
def test_zero_sizes(shape, k):
    got = jaxops.beam_search_step(np.zeros(shape, np.float32), np.zeros(shape[:2], np.float32), k)
    assert [x.shape for x in got] == [(shape[0], k)] * 3


def test_gradient_is_finite_beside_dead_beams(rng):
    logits = rng.standard_normal((4, 5), np.float32)
    logits[1], logits[2], logits[0, 0] = -np.inf, np.nan, -np.inf
    scores = np.float32([0, 0, -np.inf, 0])

    def total(logits, scores):
        got = jaxops.beam_search_step(logits, scores, 20, finished=np.arange(4) == 3, end_id=1)
        return got.scores.sum()

    d_logits, d_scores = jax.grad(total, (0, 1))(logits, scores)
    want = np.zeros((4, 5))
    want[0] = [0, 1, 1, 1, 1] - 4 * np.exp(oracles.log_softmax(logits[0].astype(np.float64)))
    np.testing.assert_allclose(d_logits, want, atol=1e-6)
    np.testing.assert_array_equal(d_scores, [4, 0, 0, 1])


@pytest.mark.parametrize(
    ("beams", "vocab", "size"), [(4, 50257, 4), (5, 51865, 4), (4, 128256, 4), (4, 128256, 2)]
)
def test_cuda_workspace_is_small(beams, vocab, size):
    workspace = _native.cpu.beam_step_workspace(beams, vocab, 2 * beams, size)
    assert workspace < 0.05 * beams * vocab * size


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ({"logits": np.zeros(5)}, ValueError, r"logits must have shape.*\(5,\)"),
        ({"logits": np.zeros((2, 5), int)}, TypeError, "logits must have float32.*int32"),
        ({"scores": np.zeros(3)}, ValueError, r"scores must have shape \(2,\).*\(3,\)"),
        ({"scores": np.zeros(2, bool)}, TypeError, "scores must have float32.*bool"),
        ({"k": 11}, ValueError, "k must be at most beams . vocab = 10, got 11"),
        ({"k": -1}, ValueError, "k must be at least 0"),
        ({"finished": np.zeros(2, bool)}, ValueError, "end_id must be given"),
        ({"finished": np.zeros(2), "end_id": 0}, TypeError, "finished must have dtype bool"),
        ({"finished": np.zeros(3, bool), "end_id": 0}, ValueError, "finished must have shape"),
        ({"finished": np.zeros(2, bool), "end_id": 5}, ValueError, "end_id must be below.*5"),
        ({"normalize": None}, TypeError, "normalize must be True or False"),
    ],
)
def test_errors(args, error, message):
    with pytest.raises(error, match=message):
        jaxops.beam_search_step(**{"logits": np.zeros((2, 5)), "scores": np.zeros(2)} | args)
