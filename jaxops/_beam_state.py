"""A model's state under `beam_search`: finding its batch axes, expanding it and reordering it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops import _checks
from jaxops._expand import expand
from jaxops._gather import gather_per_item

Leaves = Sequence[jax.Array]
BatchAxes = Sequence[int | None]


def flatten_state(state: Any, state_axes: Any, batch: int) -> tuple[Leaves, BatchAxes, Any]:
    """Returns the leaves, each one's batch axis (None if it is left alone) and the structure."""
    given: list[Any] = []
    try:
        jax.tree.map(
            lambda axis, subtree: given.extend([axis] * len(jax.tree.leaves(subtree))),
            state_axes,
            state,
            is_leaf=lambda axis: axis is None,
        )
    except ValueError:
        raise ValueError(
            f"state_axes must be a prefix of state, which is {jax.tree.structure(state)}, "
            f"got {state_axes!r}"
        ) from None

    named, structure = jax.tree.flatten_with_path(state)
    leaves, axes = [], []
    for (path, leaf), axis in zip(named, given, strict=True):
        name = f"state{jax.tree_util.keystr(path)}"
        leaf = _checks.array(name, leaf)
        shape = jnp.shape(leaf)
        if axis is not None:
            axis = _checks.static_int("each leaf of state_axes", axis)
            axis = _checks.axis_of("state_axes", axis, name, shape) if shape else None
        if axis is not None and shape[axis] != batch:
            raise ValueError(
                f"{name} must have the prompt's batch size {batch} on axis {axis}, got shape "
                f"{shape}. Give its batch axis, or None if it has none, in state_axes."
            )
        leaves.append(leaf)
        axes.append(axis)
    return leaves, tuple(axes), structure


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


def expand_to_beams(leaves: Leaves, axes: BatchAxes, beams: int) -> list[jax.Array]:
    def repeat(leaf: jax.Array, axis: int) -> jax.Array:
        times = (beams,) + (1,) * (leaf.ndim - axis - 1)
        return _merge_beams(expand(jnp.expand_dims(leaf, axis + 1), times), axis)

    return [x if axis is None else repeat(x, axis) for x, axis in zip(leaves, axes, strict=True)]


def follow_parents(leaves: Leaves, axes: BatchAxes, parents: jax.Array) -> list[jax.Array]:
    """Gives each beam its parent's state. `parents` is `[batch, beams]`."""

    def follow(leaf: jax.Array, axis: int) -> jax.Array:
        # With the batch as an axis of its own, a sharded batch needs no communication.
        split = leaf.reshape(*leaf.shape[:axis], *parents.shape, *leaf.shape[axis + 1 :])
        picks = jnp.broadcast_to(parents, split.shape[: axis + 2])
        return _merge_beams(gather_per_item(split, picks, batch_rank=axis + 1, axis=0), axis)

    if parents.shape[1] == 1:
        return list(leaves)
    return [x if axis is None else follow(x, axis) for x, axis in zip(leaves, axes, strict=True)]


def _merge_beams(x: jax.Array, axis: int) -> jax.Array:
    return x.reshape(*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])
