import numpy as np
import oracles
import pytest
from support import Native, recorded

import jaxops

SHAPES = [
    (1, 1, 1),
    (7, 3, 4),
    (256, 5, 4),
    (1500, 1, 3),
    (33, 2, 100),
    (5, 2, 1030),
    (9, 900, 2),
    (40, 401, 3),
    (1, 40001, 1),
    (1, 3001, 101),
    (11, 300, 1),
]


def history(rng, shape, bad_share=0.0):
    time, batch, beams = shape
    parents = rng.integers(0, max(beams, 1), shape, np.int32)
    bad = rng.choice(np.int32([-1, beams, -(2**31), 2**31 - 1]), shape)
    ids = rng.integers(0, 2 * time + 4, shape, np.int32)
    lengths = rng.integers(-1, time + 3, batch, np.int32)
    return ids, np.where(rng.random(shape) < bad_share, bad, parents), lengths


@pytest.mark.parametrize(("args", "expect"), recorded("paddle", "beam_search_decode"))
def test_paddle_cases(args, expect):
    np.testing.assert_array_equal(jaxops.beam_search_decode(**args), expect["out"], strict=True)


@pytest.mark.parametrize("shape", [*SHAPES, (0, 2, 3), (4, 0, 3), (4, 2, 0)])
@pytest.mark.parametrize(("end_id", "has_lengths"), [(None, False), (3, False), (3, True)])
def test_against_a_plain_walk(rng, shape, end_id, has_lengths):
    run = Native(lambda i, p, n: jaxops.beam_search_decode(i, p, lengths=n, end_id=end_id))
    for bad_share in (0, 1 / (shape[0] + 1)):
        ids, parents, lengths = history(rng, shape, bad_share)
        lengths = lengths if has_lengths else None
        want = oracles.beam_search_decode(ids, parents, lengths, end_id)
        for got in run(ids, parents, lengths):
            np.testing.assert_array_equal(got, want, strict=True)


def test_reference(rng, plain_jax):
    ids, parents, lengths = history(rng, (12, 30, 4), 0.05)
    got = jaxops.beam_search_decode(ids, parents, lengths=lengths, end_id=3)
    np.testing.assert_array_equal(got, oracles.beam_search_decode(ids, parents, lengths, 3))


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.uint32, np.int64, np.uint64])
def test_integer_dtypes(rng, x64, dtype):
    ids, parents, lengths = (abs(x).astype(dtype) for x in history(rng, (9, 3, 4)))
    ids, end_id = np.iinfo(dtype).max - ids, np.iinfo(dtype).max - 3
    got = jaxops.beam_search_decode(ids, parents, lengths=lengths, end_id=end_id)
    want = oracles.beam_search_decode(ids, parents, lengths, end_id)
    np.testing.assert_array_equal(got, want, strict=True)


def test_a_wide_parent_does_not_wrap_into_range(x64):
    got = jaxops.beam_search_decode(np.array([[[7]], [[8]]]), np.array([[[0]], [[2**32]]]))
    assert got.ravel().tolist() == [-1, 8]


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ({"ids": np.zeros((2, 3), int)}, ValueError, r"ids must have shape \[time"),
        ({"ids": np.zeros((4, 2, 3))}, TypeError, "ids must have an integer dtype"),
        ({"parent_idx": np.zeros((4, 2, 2), int)}, ValueError, "parent_idx must have shape"),
        ({"lengths": np.zeros(2, int)}, ValueError, "end_id must be given"),
        ({"lengths": np.zeros(3, int), "end_id": 0}, ValueError, r"lengths must have shape \(2,\)"),
        ({"end_id": 2**31}, ValueError, "end_id, for int32 ids, must be at most"),
    ],
)
def test_errors(args, error, message):
    tree = np.zeros((4, 2, 3), int)
    with pytest.raises(error, match=message):
        jaxops.beam_search_decode(**{"ids": tree, "parent_idx": tree} | args)
