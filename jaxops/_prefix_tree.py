"""A set of token sequences that a search can be restricted to."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import _checks
from jaxops._primitive import Op
from jaxops._signature import Signature

# The node of a beam that has left the tree. It has no children.
DEAD, ROOT = 0, 1
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PrefixTree:
    """`prefix_tree` makes one. Nodes are numbered breadth first, and siblings by token."""

    first_child: jax.Array  # [nodes + 1]
    tokens: jax.Array  # [nodes], that lead to each
    eos_id: int | None = dataclasses.field(metadata=_STATIC)
    depth: int = dataclasses.field(metadata=_STATIC)
    most_children: int = dataclasses.field(metadata=_STATIC)
    highest_token: int = dataclasses.field(metadata=_STATIC)


def prefix_tree(sequences: Iterable[Sequence[int]] | Any, eos_id: int | None = None) -> PrefixTree:
    """Builds the `allowed` argument of `beam_search`. Call it once, outside `jit`.

    Args:
        sequences: Lists of tokens, or a matrix whose rows are padded with negative numbers or
            with `eos_id`.
        eos_id: The search's end token, which is appended to each sequence that lacks it. Without
            one, all sequences have the same length.
    """
    if eos_id is not None:
        eos_id = _checks.static_int("eos_id", eos_id, 0, _checks.INT32_MAX)
    flat, lengths = _concatenate(sequences, eos_id)
    starts = np.cumsum(lengths) - lengths
    if eos_id is None:
        if lengths.min() != lengths.max() or lengths.min() == 0:
            raise ValueError(
                "without eos_id, sequences must all have one length above 0, got "
                f"{lengths.min()} to {lengths.max()}"
            )
    else:
        is_last = np.isin(np.arange(len(flat)), starts + lengths - 1, kind="table")
        if np.any((flat == eos_id) & ~is_last):
            raise ValueError(f"sequences may hold eos_id {eos_id} only as their last token")
        flat = np.append(flat, eos_id)
        lengths = lengths + ((lengths == 0) | (flat[starts + lengths - 1] != eos_id))

    tokens, parents = [np.zeros(ROOT + 1, np.int64)], [np.full(ROOT + 1, -1)]
    nodes, count = np.full(len(starts), ROOT), ROOT + 1
    for depth in range(lengths.max()):
        nodes, starts, lengths = (x[lengths > depth] for x in (nodes, starts, lengths))
        step = flat[starts + depth]
        if eos_id is not None:
            step = np.where(lengths == depth + 1, eos_id, step)
        edges, children = np.unique(nodes << 31 | step, return_inverse=True)
        parents.append(edges >> 31)
        tokens.append(edges & _checks.INT32_MAX)
        nodes, count = count + children, count + len(edges)
    _checks.indexable("the number of distinct prefixes in sequences", count + 1)

    first_child = np.searchsorted(np.concatenate(parents), np.arange(count + 1))
    labels = np.concatenate(tokens)
    arrays = (jnp.asarray(x.astype(np.int32)) for x in (first_child, labels))
    sizes = len(tokens) - 1, int(np.diff(first_child).max()), int(labels.max())
    return PrefixTree(next(arrays), next(arrays), eos_id, *sizes)


def _concatenate(sequences: Any, eos_id: int | None) -> tuple[np.ndarray, np.ndarray]:
    """All tokens but the padding, and each sequence's length."""
    if isinstance(sequences, jax.core.Tracer):
        raise TypeError("sequences must be concrete: build the tree outside jit, and pass it in")
    if getattr(sequences, "ndim", None) == 2:
        flat, widths = np.ravel(np.asarray(sequences)), [sequences.shape[1]] * len(sequences)
    else:
        try:
            rows = list(sequences)
            widths = list(map(len, rows))
            flat = np.array(list(itertools.chain.from_iterable(rows)))
        except TypeError, ValueError:
            raise TypeError("sequences must be lists of tokens, or a matrix of them") from None
    if not widths:
        raise ValueError("sequences must hold at least one sequence, got none")
    if flat.ndim != 1 or (flat.size and flat.dtype.kind not in "iu"):
        raise TypeError(f"sequences must hold integer tokens, got {flat.dtype}")
    _checks.indexable("each token of sequences", int(flat.max(initial=0)))
    owners = np.repeat(np.arange(len(widths)), widths)
    kept = flat >= 0
    if eos_id is not None:
        kept[1:] &= (flat[1:] != eos_id) | (flat[:-1] != eos_id) | (owners[1:] != owners[:-1])
    return flat[kept].astype(np.int64), np.bincount(owners[kept], minlength=len(widths))


def children(nodes: jax.Array, first_child: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Where each node's children begin and end."""
    return first_child[nodes], first_child[nodes + 1]


def descend(tree: PrefixTree, nodes: jax.Array, chosen: jax.Array) -> jax.Array:
    """The child of each node that its chosen token leads to."""
    return _descend_op(nodes, chosen, tree.first_child, tree.tokens, most=tree.most_children)[0]


def _bisect(
    nodes: jax.Array, chosen: jax.Array, first_child: jax.Array, tokens: jax.Array, *, most: int
) -> Sequence[jax.Array]:
    child, end = children(nodes, first_child)
    for bit in reversed(range((most - 1).bit_length())):
        probe = child + np.int32(1 << bit)
        child = jnp.where((probe < end) & (tokens[probe] <= chosen), probe, child)
    return [jnp.where((child < end) & (tokens[child] == chosen), child, np.int32(DEAD))]


def _signature(*operands: Any, most: int) -> Signature:
    rows = ("rows",)
    return Signature([rows, rows, ("bounds",), ("nodes",)], [rows], [np.int32], independent=rows)


_descend_op = Op("descend", _signature, _bisect, attributes=None)
