"""Slow and plain NumPy answers, which share no code with the package."""

import jax.numpy as jnp
import numpy as np
from scipy import special


def top_k(x, k, axis=-1, largest=True):
    x = np.moveaxis(x, axis, -1)
    if jnp.issubdtype(x.dtype, jnp.floating):
        # IEEE total order: by sign, then by magnitude bits.
        bits = x.view(f"u{x.itemsize}").astype(np.uint64)
        sign = np.uint64(1 << (8 * x.itemsize - 1))
        rank = np.where(bits & sign, sign - 1 - (bits ^ sign), bits + sign)
    else:
        rank = x
    indices = np.argsort(~rank if largest else rank, axis=-1, kind="stable")[..., :k]
    values = np.take_along_axis(x, indices, -1)
    return np.moveaxis(values, -1, axis), np.moveaxis(indices, -1, axis).astype(np.int32)


def log_softmax(x):
    with np.errstate(invalid="ignore", divide="ignore"):
        shifted = x - x.max(-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def softmax_mask(shape, axis, length, where):
    kept = np.broadcast_to(True if where is None else where, shape)
    if length is None:
        return kept
    length = np.broadcast_to(length, np.delete(shape, axis))
    return kept & np.moveaxis(np.arange(shape[axis]) < length[..., None], -1, axis)


def masked_log_softmax(x, axis, kept):
    rows = np.moveaxis(np.where(kept, x, -np.inf), axis, -1)
    return np.where(kept, np.moveaxis(log_softmax(rows), -1, axis), -np.inf)


def softmax_tangent(y, given, axis, kept, log, transposed):
    """The derivative at result `y`, and the size of the terms that it is a difference of."""
    given, p = np.where(kept, given.astype(np.float64), 0), np.exp(y) if log else y
    outside, weight, inside = (1, p, 1) if log and transposed else (1, 1, p) if log else (p, p, p)

    def combine(values, sign):
        return kept * (
            outside * values + sign * weight * (inside * values).sum(axis, keepdims=True)
        )

    return combine(given, -1), combine(abs(given), 1)


def gelu(x, approximate):
    """The value and the slope."""
    x = np.asarray(x, np.float64)
    if not approximate:
        gate = special.ndtr(x)
        return x * gate, gate + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi)
    u, du = np.sqrt(8 / np.pi) * np.array([x + 0.044715 * x**3, 1 + 3 * 0.044715 * x**2])
    return x * special.expit(u), special.expit(u) * (1 + x * special.expit(-u) * du)


def candidate_scores(logits, scores, finished=None, end_id=None, normalize=True):
    """Every candidate's float64 score, and the logit that breaks its ties."""
    logits, scores = logits.astype(np.float64), scores.astype(np.float64)[..., None]
    if finished is not None:
        logits[finished] = np.where(np.arange(logits.shape[-1]) == end_id, 0, -np.inf)
    log_probs = log_softmax(logits) if normalize else logits
    dead = (scores == -np.inf) | (logits == -np.inf).all(-1, keepdims=True)
    return np.where(dead, -np.inf, scores + log_probs), logits


def beam_search_step(logits, scores, k=None, **options):
    totals, logits = candidate_scores(logits, scores, **options)
    *batch, beams, vocab = logits.shape
    totals, logits = (x.reshape(*batch, beams * vocab) for x in (totals, logits))
    parents = np.broadcast_to(np.arange(beams * vocab) // vocab, totals.shape)
    best = np.lexsort((-logits, parents, -totals))[..., : beams if k is None else k]
    return best % vocab, np.take_along_axis(totals, best, -1), best // vocab


def beam_search_decode(ids, parents, lengths=None, end_id=None):
    time, batch, beams = ids.shape
    out = np.full_like(ids, 0 if end_id is None else end_id)
    for item in range(batch):
        length = time if lengths is None else min(max(int(lengths[item]), 0), time)
        for path in range(beams):
            beam, tokens = path, []
            for t in reversed(range(length)):
                tokens.insert(0, int(ids[t, item, beam]) if 0 <= beam < beams else -1)
                beam = int(parents[t, item, beam]) if 0 <= beam < beams else -1
            kept = tokens[: tokens.index(end_id)] if end_id in tokens else tokens
            out[: len(kept), item, path] = kept
    return out


def gather(x, indices, axis, fill):
    n, indices = x.shape[axis], np.asarray(indices, np.int64)
    filler = np.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), fill, x.dtype)
    rows = np.where((indices < -n) | (indices >= n), n, indices % max(n, 1))
    return np.take(np.concatenate([x, filler], axis), rows, axis)


def scatter_add(updates, indices, axis, n):
    shape = (*updates.shape[:axis], n + 1, *updates.shape[axis + indices.ndim :])
    table = np.zeros(shape, np.complex128 if updates.dtype.kind == "c" else np.float64)
    rows = np.where((indices < -n) | (indices >= n), n, indices % max(n, 1))
    np.add.at(table, (slice(None),) * axis + (rows,), updates.astype(table.dtype))
    return np.delete(table, n, axis)


def expanded_rows(rows, repeats, offsets, total):
    """The row of x under each row of the result, or `rows` for padding."""
    offsets = np.arange(rows + 1) if offsets is None else np.clip(offsets, 0, rows)
    sources = []
    for begin, end, times in zip(
        offsets.tolist(), offsets[1:].tolist(), repeats.tolist(), strict=False
    ):
        if end < begin or len(sources) >= total:
            break
        sources += list(range(begin, end)) * min(max(times, 0), total // max(end - begin, 1) + 1)
    return np.array((sources + [rows] * total)[:total], np.int64)


def attention(query, keys, values, visible, scale, bias=0.0):
    """`query` is [rows, heads, size], and `keys` are [rows, positions, kv_heads, size]."""
    group = query.shape[1] // keys.shape[2]
    keys, values = (
        np.where(visible[:, :, None, None], x.astype(float), 0).repeat(group, 2)
        for x in (keys, values)
    )
    scores = np.einsum("rhs,rphs->rhp", query.astype(float), keys) * scale + bias
    scores = np.where(visible[:, None], scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    return np.einsum("rhp,rphs->rhs", weights, values)


def constrain(
    log_probs,
    prompt,
    generated,
    *,
    eos_id=(),
    repetition_penalty=1.0,
    no_repeat_ngram_size=0,
    min_new_tokens=0,
    suppress_tokens=(),
    allowed=None,
):
    seen, n = [token for token in prompt if token >= 0] + list(generated), no_repeat_ngram_size
    log_probs = log_probs.copy()
    log_probs[list(set(seen))] *= repetition_penalty
    for i in range(len(seen) - n + 1 if n else 0):
        if seen[i : i + n - 1] == seen[len(seen) - n + 1 :]:
            log_probs[seen[i + n - 1]] = -np.inf
    log_probs[[*suppress_tokens, *(eos_id if len(generated) < min_new_tokens else ())]] = -np.inf
    if allowed is not None:
        t = len(generated)
        nexts = [member[t] for member in allowed if member[:t] == generated and len(member) > t]
        log_probs[~np.isin(np.arange(len(log_probs)), nexts)] = -np.inf
    return log_probs


def beam_search(
    log_probs_after,
    *,
    num_beams,
    max_new_tokens,
    eos_id=(),
    length_penalty=1.0,
    early_stopping=False,
):
    """One item's finished (score, tokens), best first. `log_probs_after(tokens)` is the model."""
    running, pool = [(0.0, ())], []
    for t in range(1, max_new_tokens + 1):
        totals = np.array([total + log_probs_after(tokens) for total, tokens in running])
        best = np.argsort(-totals.ravel(), kind="stable")[: max(2, 1 + len(eos_id)) * num_beams]
        survivors = []
        for place, (beam, token) in enumerate(
            zip(*np.unravel_index(best, totals.shape), strict=True)
        ):
            total, tokens = totals[beam, token], (*running[beam][1], int(token))
            if total == -np.inf:
                break
            if token not in eos_id and t < max_new_tokens:
                survivors.append((total, tokens))
            elif place < num_beams:
                pool.append((total / t**length_penalty, tokens))
        running = survivors[:num_beams]
        pool = sorted(pool, key=lambda entry: -entry[0])[:num_beams]
        if not running:
            break
        if len(pool) == num_beams:
            length = max_new_tokens if early_stopping == "never" and length_penalty > 0 else t
            hopeless = running[0][0] / length**length_penalty <= pool[-1][0]
            if early_stopping is True or num_beams == 1 or hopeless:
                break
    return pool
