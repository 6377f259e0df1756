import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from support import Native, kernel_calls

import jaxops

CONTEXTS = 53


def search(table, prompt, **options):
    def step(tokens, context):
        context = (31 * context + tokens) % CONTEXTS
        return table[context], context

    options = {"num_return_sequences": options["num_beams"]} | options
    return jaxops.beam_search(step, jnp.zeros(len(prompt), np.int32), prompt, **options)


def log_probs_after(log_probs, prompt, rules, tokens):
    context = functools.reduce(lambda c, t: (31 * c + t) % CONTEXTS, (prompt[-1], *tokens), 0)
    return oracles.constrain(log_probs[context], prompt, tokens, **rules)


def check_against_plain_search(table, prompt, beams, steps, eos_id=(), process=None, **rules):
    options = {"num_beams": beams, "max_new_tokens": steps, "eos_id": eos_id}
    ours = options | rules | {"process": process, "return_log_probs": True}
    if "allowed" in rules:
        ours["allowed"] = jaxops.prefix_tree(rules["allowed"], *eos_id)
    results = Native(functools.partial(search, **ours))(table, prompt)
    log_probs = oracles.log_softmax(table.astype(float))
    for item, own in enumerate(prompt.tolist()):
        after = functools.partial(log_probs_after, log_probs, own, rules | {"eos_id": eos_id})
        want = np.array([score for score, _ in oracles.beam_search(after, **options)])
        for got in results:
            np.testing.assert_allclose(got.scores[item, : len(want)], want, 1e-5, 1e-6)
            assert not got.lengths[item, len(want) :].any()
            # Ties may be broken either way, so each hypothesis is scored again.
            for row, score in enumerate(want[:8]):
                tokens = tuple(got.sequences[item, row, : got.lengths[item, row]].tolist())
                each = [after(tokens[:t])[token] for t, token in enumerate(tokens)]
                np.testing.assert_allclose(sum(each) / len(each), score, 1e-5, 1e-6)
                padded = each + [0] * (steps - len(each))
                np.testing.assert_allclose(got.log_probs[item, row], padded, 1e-5, 2e-5)


def likely_tokens_first(rng, vocab, dtype=np.float32):
    """A few scattered tokens are likely everywhere, so that hypotheses repeat them."""
    table = rng.standard_normal((CONTEXTS, vocab), np.float32)
    likely = np.r_[vocab - 1, rng.permutation(vocab - 1)[:5]]
    table[:, likely] += 1 + np.log(vocab) / 2
    return table.astype(dtype), likely


def ragged_prompt(rng, tokens, width):
    prompt = rng.choice(tokens, (3, width)).astype(np.int32)
    return np.where(np.arange(width) < [[0], [width // 2], [width - 1]], -1, prompt)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("process", [None, lambda x, tokens, t: x], ids=["fused", "processed"])
def test_random_constraints(seed, process):
    rng = np.random.default_rng(seed)
    table, likely = likely_tokens_first(rng, [9, 700, 5003, 50257][seed % 4])
    check_against_plain_search(
        table,
        ragged_prompt(rng, likely, int(rng.choice([1, 6]))),
        beams=int(rng.choice([1, 3, 8])),
        steps=7,
        eos_id=tuple(likely[1 : 1 + seed % 3].tolist()),
        process=process,
        repetition_penalty=float(rng.choice([0.4, 1, 1.7])),
        no_repeat_ngram_size=int(rng.integers(4)),
        min_new_tokens=int(rng.choice([0, 3, 9])),
        suppress_tokens=likely[5 : 5 + seed % 2].tolist(),
    )


@pytest.mark.parametrize(
    ("vocab", "beams", "dtype", "penalty"),
    [
        (30011, 4, jnp.bfloat16, 1.3),
        (4001, 2, np.float16, 0.2),
        (40009, 70, np.float32, 1.3),
        (400009, 2, np.float32, 0.8),
    ],
)
def test_long_histories_that_hold_the_best_tokens(rng, vocab, beams, dtype, penalty):
    table, _ = likely_tokens_first(rng, vocab, dtype)
    best = np.argsort(-table.astype(np.float32))[:, :20].ravel()
    rules = {"repetition_penalty": penalty, "no_repeat_ngram_size": 2}
    check_against_plain_search(table, ragged_prompt(rng, best, 1500), beams, 2, **rules)


def test_a_search_of_fixed_length_with_jit_disabled(rng):
    table, likely = likely_tokens_first(rng, 9)
    options = {"num_beams": 2, "max_new_tokens": 3, "repetition_penalty": 1.2}
    run = functools.partial(search, jnp.asarray(table), likely[None], **options)
    want = run()
    with jax.disable_jit():
        np.testing.assert_array_equal(run().sequences, want.sequences)


def random_members(rng, vocab, count, lengths, end=()):
    choices = [rng.integers(2, vocab, size) for size in (count // 2, 3, 3, 9)]
    rows = np.stack([rng.choice(tokens, count) for tokens in choices], 1).tolist()
    return sorted({(*row[: rng.choice(lengths)], *end) for row in rows})


@pytest.mark.parametrize("vocab", [12, 9001])
@pytest.mark.parametrize("rules", [{}, {"repetition_penalty": 2.0, "min_new_tokens": 2}], ids=str)
@pytest.mark.parametrize("process", [None, lambda x, tokens, t: x], ids=["fused", "processed"])
def test_a_prefix_tree(rng, vocab, rules, process):
    table, likely = likely_tokens_first(rng, vocab)
    allowed = random_members(rng, vocab, 300, [0, 1, 2, 4], end=(1,))
    prompt = ragged_prompt(rng, likely, 4)
    check_against_plain_search(table, prompt, 6, 6, (1,), process, allowed=allowed, **rules)


@pytest.mark.parametrize("eos_id", [None, 1])
def test_enough_beams_score_a_small_set_exhaustively(rng, eos_id):
    table, _ = likely_tokens_first(rng, 3000)
    members = random_members(rng, 3000, 40, [1, 3] if eos_id else [4])
    tree = jaxops.prefix_tree(members, eos_id)
    got = search(
        jnp.asarray(table),
        np.array([[5]]),
        num_beams=64,
        max_new_tokens=4,
        eos_id=eos_id,
        allowed=tree,
    )
    after = functools.partial(log_probs_after, oracles.log_softmax(table.astype(float)), [5], {})
    members = [(*member, eos_id) for member in members] if eos_id else members
    scores = {x: np.mean([after(x[:t])[token] for t, token in enumerate(x)]) for x in members}
    found = [
        tuple(row[:n].tolist())
        for row, n in zip(got.sequences[0], got.lengths[0], strict=True)
        if n
    ]
    assert found == sorted(members, key=scores.get, reverse=True)
    np.testing.assert_allclose(got.scores[0, : len(found)], [scores[x] for x in found], 1e-5)


def test_a_million_sequences_and_256_beams_give_only_members(rng):
    members = rng.integers(2, 1024, (10**6, 4))
    table = jnp.asarray(likely_tokens_first(rng, 1024)[0])
    tree = jaxops.prefix_tree(members)
    got = search(table, np.array([[3], [4]]), num_beams=256, max_new_tokens=4, allowed=tree)
    codes = np.asarray(got.sequences) @ 1024 ** np.arange(4)
    assert np.isin(codes, members @ 1024 ** np.arange(4)).all()
    assert all(len(set(row)) == 256 for row in codes.tolist())


def test_a_tree_is_the_same_from_lists_and_padded_rows_with_or_without_end_tokens():
    want = jaxops.prefix_tree([[4, 2], [], [4], [4, 2]], eos_id=1)
    got = jaxops.prefix_tree(np.array([[4, 1, -1], [-1, 4, 2], [1, -1, -1]]), eos_id=1)
    jax.tree.map(np.testing.assert_array_equal, got, want)
    got = jaxops.prefix_tree(np.array([[4, 1, 1], [1, 1, 1], [4, 2, 1]]), eos_id=1)
    jax.tree.map(np.testing.assert_array_equal, got, want)


def test_options_may_be_sets_none_and_concrete_scalars(rng):
    run = functools.partial(
        search, jnp.asarray(likely_tokens_first(rng, 9)[0]), np.array([[2]]), **SMALL
    )
    got = run(suppress_tokens={2, 3}, length_penalty=jnp.float32(2))
    np.testing.assert_array_equal(got.scores, run(suppress_tokens=[2, 3], length_penalty=2).scores)
    np.testing.assert_array_equal(run(suppress_tokens=None).scores, run().scores)


def test_process_sees_constrained_log_probs_the_tokens_and_the_step(rng):
    table, seen = jnp.asarray(likely_tokens_first(rng, 9)[0]), []

    def count_up(log_probs, tokens, t):
        jax.debug.callback(lambda *args: seen.append(args), log_probs, tokens, t, ordered=True)
        return jnp.where(jnp.arange(9) == tokens[:, t, None] + 1, log_probs, -jnp.inf)

    options = {"num_beams": 2, "max_new_tokens": 3, "suppress_tokens": [0], "process": count_up}
    assert search(table, np.array([[-1, 4]]), **options).sequences[0, 0].tolist() == [5, 6, 7]
    jax.effects_barrier()
    log_probs, tokens, t = seen[1]
    assert log_probs.shape == (2, 9) and log_probs[0, 0] == -np.inf
    assert tokens[0].tolist() == [-1, 4, 5, -1, -1] and t == 2


RULES = {
    "repetition_penalty": 1.2,
    "no_repeat_ngram_size": 2,
    "min_new_tokens": 2,
    "suppress_tokens": [3],
}
SMALL = {"num_beams": 2, "max_new_tokens": 4, "eos_id": 1}


def test_built_in_constraints_are_part_of_the_step_kernel():
    lowered = jax.jit(functools.partial(search, **SMALL, **RULES)).lower(
        np.ones((CONTEXTS, 9)), np.array([[2]])
    )
    assert (
        "jaxops_constrained_step" in kernel_calls(lowered)
        and "exponential" not in lowered.as_text()
    )


@pytest.mark.parametrize("vocab", [9, 9001])
def test_nan_and_foreign_prompt_tokens_stay_in_their_own_item(rng, vocab):
    table = likely_tokens_first(rng, vocab)[0]

    def scores(poison, prompt):
        def step(tokens, poison):
            return jnp.asarray(table)[tokens % CONTEXTS].at[:, 3].add(poison), poison

        return jaxops.beam_search(
            step, np.float32(poison), np.array(prompt), **SMALL, **RULES
        ).scores

    got = scores([np.nan, 0], [[3, 2], [2**31 - 1, 2]])
    assert np.isnan(got[0]) and got[1] == scores([0], [[2]])[0]


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty must be above 0"),
        ({"no_repeat_ngram_size": -1}, ValueError, "no_repeat_ngram_size must be at least 0"),
        ({"min_new_tokens": 1.5}, TypeError, "min_new_tokens must be a static integer"),
        (
            {"suppress_tokens": [9]},
            ValueError,
            "suppress_tokens must be below the vocabulary size 9",
        ),
        ({"process": 3}, TypeError, "process must be callable"),
        (
            {"process": lambda x, tokens, t: x[0]},
            ValueError,
            r"process must return floats of shape \(2, 9\)",
        ),
        ({"allowed": [[2]]}, TypeError, "allowed must be a PrefixTree"),
        ({"allowed": jaxops.prefix_tree([[2]], 0)}, ValueError, "eos_id must be 0, as given"),
        (
            {"allowed": jaxops.prefix_tree([[2] * 4], 1)},
            ValueError,
            "max_new_tokens must be at least 5",
        ),
        (
            {"allowed": jaxops.prefix_tree([[2]]), "eos_id": None},
            ValueError,
            "max_new_tokens must be 1",
        ),
        (
            {"allowed": jaxops.prefix_tree([[9]], 1)},
            ValueError,
            "each token of allowed must be below",
        ),
        (
            {"vocab_axis_name": "model"},
            ValueError,
            "vocab_axis_name must name axes of an enclosing",
        ),
    ],
)
def test_errors(args, error, message):
    with pytest.raises(error, match=message):
        search(jnp.ones((CONTEXTS, 9)), np.array([[2]]), **SMALL | args)


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        (([],), ValueError, "at least one sequence"),
        (([1, 2],), TypeError, "sequences must be lists of tokens"),
        (([[1.5]],), TypeError, "sequences must hold integer tokens"),
        (([[2**31]],), ValueError, "each token of sequences must be at most"),
        (([[1], [1, 2]],), ValueError, "without eos_id, sequences must all have one length"),
        (([[1, 2]], 1), ValueError, "may hold eos_id 1 only as their last token"),
    ],
)
def test_errors_of_the_tree(args, error, message):
    with pytest.raises(error, match=message):
        jaxops.prefix_tree(*args)
