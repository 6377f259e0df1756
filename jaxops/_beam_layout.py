"""How a search's arrays lie on a mesh.

A loop must keep each array's explicit sharding and its varying `shard_map` axes. So the prompt and
the state take on, from the start, whatever `step` and the choice of beams will give them.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax

from jaxops import _sharding


class Layout(NamedTuple):
    """Of one array."""

    sharding: Any  # None without explicit mesh axes
    varying: frozenset[Any]

    @staticmethod
    def of(aval: Any) -> Layout:
        sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
        return Layout(sharding, frozenset(aval.manual_axis_type.varying))

    def names(self, axis: int) -> tuple[Any, ...]:
        """The mesh axes that divide `axis`."""
        entry = self.sharding and dict(enumerate(self.sharding.spec)).get(axis)
        return _sharding.as_names(entry) if entry else ()

    def impose(self, x: jax.Array) -> jax.Array:
        if self.sharding and jax.typeof(x).sharding != self.sharding:
            x = jax.reshard(x, self.sharding)
        return _sharding.vary_over(self.varying, x)


def impose(layouts: Sequence[Layout], tree: Any) -> Any:
    arrays, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, map(Layout.impose, layouts, arrays, strict=True))


def widened(
    given: Sequence[Any],
    returned: Sequence[Any],
    batch_axes: Sequence[int | None],
    batch: int,
    choosing: frozenset[Any],
) -> tuple[Layout, ...]:
    """Layouts for the arguments of `step` that also hold its results, given as avals.

    The first argument is the tokens, and the first result the logits. The choice of beams varies
    over the `choosing` axes.
    """
    pairs = [(Layout.of(x), Layout.of(y)) for x, y in zip(given, returned, strict=True)]
    mesh = next((x.sharding.mesh for pair in pairs for x in pair if x.sharding), None)
    offers = (
        layout.names(axis)
        for pair, axis in zip(pairs, batch_axes, strict=True)
        for layout in pair
        if axis is not None
    )
    batch_names = next(
        (x for x in offers if x and mesh and batch % math.prod(map(mesh.shape.get, x)) == 0), ()
    )

    def widen(rank: int, layouts: Iterable[Layout], batch_axis: int | None) -> Layout:
        varying = frozenset() if batch_axis is None else choosing
        placed = {} if batch_axis is None else {batch_axis: batch_names}
        for layout in layouts:
            varying |= layout.varying
            for axis in range(rank):
                names = layout.names(axis)
                if names and all(set(names).isdisjoint(taken) for taken in placed.values()):
                    placed.setdefault(axis, names)
        spec = jax.P(*(placed.get(axis) or None for axis in range(rank)))
        return Layout(mesh and jax.NamedSharding(mesh, spec), varying)

    state = map(widen, (x.ndim for x in given[1:]), pairs[1:], batch_axes[1:], strict=True)
    return widen(2, [], 0), *state
