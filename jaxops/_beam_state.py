"""A model's state under `beam_search`: finding its batch axes, expanding it and reordering it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops import _checks
from jaxops._expand import expand
from jaxops._kv_cache import BATCH_AXES, KVCache
from jaxops._reorder import reorder

# Arrays, and caches taken whole.
type Leaves = Sequence[Any]
type BatchAxes = Sequence[int | None]


def _is_cache(node: Any) -> bool:
    return isinstance(node, KVCache)


def flatten_state(state: Any, state_axes: Any, batch: int) -> tuple[Leaves, BatchAxes, Any]:
    """Returns the leaves, each one's batch axis (None if it is left alone) and the structure."""
    given: list[Any] = []
    try:
        jax.tree.map(
            lambda axis, subtree: given.extend([axis] * len(jax.tree.leaves(subtree, _is_cache))),
            state_axes,
            state,
            is_leaf=lambda axis: axis is None,
        )
    except ValueError:
        raise ValueError(
            f"state_axes must be a prefix of state, which is {jax.tree.structure(state)}, "
            f"got {state_axes!r}"
        ) from None

    named, structure = jax.tree.flatten_with_path(state, _is_cache)
    leaves, axes = [], []
    for (path, leaf), axis in zip(named, given, strict=True):
        name = f"state{jax.tree_util.keystr(path)}"
        if _is_cache(leaf):
            if leaf.ancestry.shape[:2] != (batch, 1):
                raise ValueError(
                    f"{name} must be a cache of the prompt's batch size {batch}, with one beam, "
                    f"got {leaf.ancestry.shape[0]} with {leaf.ancestry.shape[1]}"
                )
            axis = 0
        else:
            leaf = _checks.array(name, leaf)
            axis = axis if axis is None else _batch_axis(name, jnp.shape(leaf), axis, batch)
        leaves.append(leaf)
        axes.append(axis)
    return leaves, tuple(axes), structure


def _batch_axis(name: str, shape: tuple[int, ...], axis: Any, batch: int) -> int | None:
    axis = _checks.static_int("each leaf of state_axes", axis)
    if not shape:
        return None
    axis = _checks.axis_of("state_axes", axis, name, shape)
    if shape[axis] != batch:
        raise ValueError(
            f"{name} must have the prompt's batch size {batch} on axis {axis}, got shape "
            f"{shape}. Give its batch axis, or None if it has none, in state_axes."
        )
    return axis


def axes_of_arrays(leaves: Leaves, axes: BatchAxes) -> list[int | None]:
    """The batch axis of each array, those inside caches too."""
    nested = [BATCH_AXES if _is_cache(x) else [axis] for x, axis in zip(leaves, axes, strict=True)]
    return [axis for axes in nested for axis in axes]


def changing_axes(model: Any, state: Any, axes: BatchAxes) -> BatchAxes:
    """`axes`, with None for leaves that the jaxpr of `step` returns as they came.

    Those are the same in all of an item's beams, and need no reordering.
    """
    structure: Any = jax.tree.structure(state)
    pairs = zip(model.invars[1:], model.outvars[1:], strict=True)
    flags = structure.unflatten(given is not returned for given, returned in pairs)
    changes = [x.length if _is_cache(x) else x for x in jax.tree.leaves(flags, _is_cache)]
    return tuple(axis if changed else None for axis, changed in zip(axes, changes, strict=True))


def changing_caches(state: Any, changing: BatchAxes) -> dict[str, KVCache]:
    named = zip(jax.tree.leaves_with_path(state, _is_cache), changing, strict=True)
    return {
        f"state{jax.tree_util.keystr(path)}": leaf
        for (path, leaf), axis in named
        if _is_cache(leaf) and axis is not None
    }


def check_unchanged(before: Any, after: Any) -> None:
    """Raises unless the state that `step` returned can be passed to it again."""

    def describe(state: Any) -> dict[str, str]:
        return {
            f"state{jax.tree_util.keystr(path)}": f"{leaf.dtype}{list(leaf.shape)}"
            for path, leaf in jax.tree.leaves_with_path(state)
        }

    old, new = describe(before), describe(after)
    for name in old | new:
        if old.get(name) != new.get(name):
            raise TypeError(
                f"step must keep the state's structure, shapes and dtypes, but {name} went in as "
                f"{old.get(name, 'nothing')} and came out as {new.get(name, 'nothing')}"
            )
    structures: list[Any] = [jax.tree.structure(state) for state in (before, after)]
    if structures[0] != structures[1]:
        raise TypeError(
            f"step must keep the state's structure, {structures[0]}, got {structures[1]}"
        )


def expand_to_beams(leaves: Leaves, axes: BatchAxes, beams: int) -> list[Any]:
    def repeat(leaf: Any, axis: int) -> Any:
        if _is_cache(leaf):
            return leaf.with_beams(beams)
        if beams == 1:
            return leaf
        times = (beams,) + (1,) * (leaf.ndim - axis - 1)
        return _merge_beams(expand(jnp.expand_dims(leaf, axis + 1), times), axis)

    return [x if axis is None else repeat(x, axis) for x, axis in zip(leaves, axes, strict=True)]


def follow_parents(leaves: Leaves, axes: BatchAxes, parents: jax.Array) -> list[Any]:
    """Gives each beam its parent's state. `parents` is `[batch, beams]`."""

    def follow(leaf: Any, axis: int) -> Any:
        return leaf.reorder(parents) if _is_cache(leaf) else reorder(leaf, parents, axis)

    if parents.shape[1] == 1:
        return list(leaves)
    return [x if axis is None else follow(x, axis) for x, axis in zip(leaves, axes, strict=True)]


def _merge_beams(x: jax.Array, axis: int) -> jax.Array:
    return x.reshape(*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])
