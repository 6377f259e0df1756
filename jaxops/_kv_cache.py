"""A KV cache whose keys and values stay where they were written."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxops import _checks
from jaxops._gather import gather_per_item
from jaxops._sharding import call_on_shards, per_item
from jaxops._signature import Signature

# Of each of a cache's fields.
BATCH_AXES = 1, 1, 0, 1, 1, 0, None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class KVCache:
    """The keys and values of all a model's layers. `kv_cache` makes one.

    A beam writes each position to its own slot. When beams are reordered, only the ancestry, which
    says in whose slot each beam finds each position, follows the parents.
    """

    prompt_keys: jax.Array  # [layers, batch, kv_heads, prompt, head_size]
    prompt_values: jax.Array
    prompt_mask: jax.Array  # [batch, prompt]
    keys: jax.Array  # [layers, batch, kv_heads, capacity, beams, head_size]
    values: jax.Array
    ancestry: jax.Array  # [batch, beams, capacity]
    length: jax.Array  # positions appended so far

    @property
    def capacity(self) -> int:
        return self.ancestry.shape[-1]

    def with_beams(self, num_beams: int) -> KVCache:
        """Gives each item `num_beams` beams. `beam_search` does this itself."""
        num_beams = _checks.static_int("num_beams", num_beams, 1)
        if self.capacity and self.ancestry.shape[1] != 1:
            raise ValueError(f"the cache must have one beam, got {self.ancestry.shape[1]}")
        widths = [(0, 0)] * 4 + [(0, num_beams - 1), (0, 0)]
        return dataclasses.replace(
            self,
            keys=jnp.pad(self.keys[..., :1, :], widths),
            values=jnp.pad(self.values[..., :1, :], widths),
            ancestry=self._with_own_future(
                per_item(self.ancestry, np.int32(0), num_beams, self.capacity)
            ),
        )

    def reorder(self, parent_idx: ArrayLike) -> KVCache:
        """Gives each beam its parent's past. `beam_search` does this itself."""
        parents = _checks.integers("parent_idx", _checks.array("parent_idx", parent_idx))
        _checks.shaped("parent_idx", parents, self.ancestry.shape[:2], "the batch and beams")
        parents = _checks.saturate(parents, np.int32)
        inherited = gather_per_item(self.ancestry, parents, batch_rank=1, axis=0)
        return dataclasses.replace(self, ancestry=self._with_own_future(inherited))

    def _with_own_future(self, ancestry: jax.Array) -> jax.Array:
        own, position = (lax.broadcasted_iota(np.int32, ancestry.shape[1:], i) for i in (0, 1))
        return jnp.where(position < self.length, ancestry, own)


def kv_cache(
    keys: ArrayLike | Sequence[ArrayLike],
    values: ArrayLike | Sequence[ArrayLike],
    *,
    capacity: int = 0,
    mask: ArrayLike | None = None,
) -> KVCache:
    """Makes a cache from the keys and values of a prompt, or of an encoder's output.

    Args:
        keys: `[layers, batch, length, kv_heads, head_size]`, or a list of layers, or one layer.
            The length may be 0.
        values: The same shape and dtype.
        capacity: How many positions can be appended. 0 suits cross-attention.
        mask: `[batch, length]` booleans, False for padding.
    """
    return _kv_cache(
        _layers("keys", keys),
        _layers("values", values),
        mask if mask is None else _checks.array("mask", mask),
        _checks.static_int("capacity", capacity, 0, _checks.INT32_MAX),
    )


def _layers(name: str, value: Any) -> Any:
    if not isinstance(value, Sequence):
        return _checks.array(name, value)
    layers = [_checks.array(name, layer) for layer in value]
    shapes = list(map(jnp.shape, layers))
    if len(set(shapes)) != 1:
        raise ValueError(f"{name} must hold one or more layers of one shape, got {shapes}")
    return layers


@functools.partial(jax.jit, static_argnums=3)
def _kv_cache(keys: Any, values: Any, mask: jax.Array | None, capacity: int) -> KVCache:
    keys, values = (jnp.stack(x) if isinstance(x, list) else x for x in (keys, values))
    keys = _checks.floats("keys", keys)
    if keys.ndim not in (4, 5) or 0 in (*keys.shape[:-4], *keys.shape[-2:]):
        raise ValueError(
            "keys must have shape [layers, batch, length, kv_heads, head_size] or lack the first "
            f"axis, and only batch and length may be 0, got {keys.shape}"
        )
    _checks.shaped("values", values, keys.shape, "that of keys")
    if values.dtype != keys.dtype:
        raise TypeError(f"values must have the dtype of keys, {keys.dtype}, got {values.dtype}")
    keys, values = (
        x.swapaxes(-2, -3) if x.ndim == 5 else x.swapaxes(1, 2)[None] for x in (keys, values)
    )
    _, batch, _, length, _ = keys.shape
    _checks.indexable("the length of keys plus capacity", length + capacity)
    if mask is not None:
        mask = _checks.booleans("mask", mask)
        _checks.shaped("mask", mask, (batch, length), "the batch and length of keys")

    # Only the batch and the heads stay sharded, and padding nothing keeps them so.
    axes = [("layers", "item", "heads", "prompt", "size")] * 2
    signature = Signature(axes, axes, [keys.dtype] * 2, independent=["item", "heads"])
    keys, values = call_on_shards(lambda *pair: pair, signature, [keys, values])
    empty = jnp.pad(keys[:, :, :, :0, None], [(0, 0)] * 3 + [(0, capacity), (0, 0), (0, 0)])
    ancestry = per_item(keys[0], np.int32(0), 1, capacity)
    mask = per_item(keys[0], np.True_, length) if mask is None else mask
    return KVCache(keys, values, mask, empty, empty, ancestry, jnp.zeros((), np.int32))
