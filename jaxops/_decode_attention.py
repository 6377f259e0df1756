"""decode_attention."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxops import _checks, _native
from jaxops._kv_cache import KVCache
from jaxops._primitive import Op
from jaxops._signature import Signature


def decode_attention(
    query: ArrayLike,
    cache: KVCache,
    key: ArrayLike | None = None,
    value: ArrayLike | None = None,
    *,
    layer: ArrayLike | None = None,
    scale: float | None = None,
    bias: ArrayLike | None = None,
) -> tuple[jax.Array, KVCache]:
    """Appends one token's key and value to a layer of `cache`, and attends to that layer.

    At each step, every layer appends once, starting with layer 0. Past the cache's capacity nothing
    is written, and the result is NaN. It cannot be differentiated.

    Args:
        query: `[batch * beams, heads, head_size]`. `heads` is a multiple of the cache's.
        cache: From `kv_cache`.
        key: `[batch * beams, kv_heads, head_size]`. Leave it out for cross-attention.
        value: As `key`.
        layer: Needed if the cache has several. It may be traced.
        scale: Multiplies the dot products; `1 / sqrt(head_size)` by default.
        bias: Added to them. It broadcasts to `[batch, heads, prompt length + capacity]`.

    Returns:
        An array like `query`, and the cache to use from then on.
    """
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a KVCache from kv_cache, got {type(cache).__name__}")
    if (key is None) != (value is None):
        raise ValueError("key and value must be given together, got only one")
    layers = cache.keys.shape[0]
    if layer is None and layers > 1:
        raise ValueError(f"layer must be given for a cache of {layers} layers, got None")
    if not (layer is None or isinstance(layer, jax.core.Tracer)):
        layer = _checks.static_int("layer", layer, 0, layers - 1)
    attended, written = _attend(
        _checks.array("query", query),
        cache,
        [] if key is None else [_checks.array("key", key), _checks.array("value", value)],
        layer,
        bias if bias is None else _checks.array("bias", bias),
        scale if scale is None else _checks.static_real("scale", scale),
    )
    # What did not change does not pass through jit, which would copy it in an eager call.
    return attended, dataclasses.replace(cache, **written) if written else cache


@functools.partial(jax.jit, static_argnums=5)
def _attend(
    query: jax.Array,
    cache: KVCache,
    fresh: Sequence[jax.Array],
    layer: jax.Array | None,
    bias: jax.Array | None,
    scale: float | None,
) -> tuple[jax.Array, dict[str, jax.Array]]:
    query, dtype = _checks.floats("query", query), cache.keys.dtype
    beams, group = _beams_and_group(query, cache)
    _, batch, kv_heads, prompt, size = cache.prompt_keys.shape
    if fresh and cache.capacity == 0:
        raise ValueError("key and value need a cache with some capacity, got capacity=0")
    if cache.capacity == 0:
        cache = cache.with_beams(beams)
    layer = _checks.integers("layer", 0 if layer is None else layer)
    layer = _checks.saturate(_checks.shaped("layer", layer, (), "a scalar"), np.int32)

    def per_beam(name: str, x: jax.Array) -> jax.Array:
        shape = batch * beams, kv_heads, size
        x = _checks.shaped(name, _checks.floats(name, x), shape, "the rows, kv_heads and head size")
        return x.astype(dtype).reshape(batch, beams, kv_heads, size)[:, :, :, None]

    shape = batch, kv_heads * group, prompt + cache.capacity
    if bias is None:
        bias = jnp.zeros((*shape[:2], 0))
    else:
        meaning = "the batch, heads, and prompt length plus capacity"
        bias = _checks.broadcastable("bias", _checks.floats("bias", bias), shape, meaning)
        bias = jnp.broadcast_to(bias, shape)

    # Under explicit sharding, JAX splits or merges only one axis at a time.
    by_beam = batch, beams, *query.shape[1:]
    queries = query.astype(dtype).reshape(by_beam).reshape(batch, beams, kv_heads, group, size)
    # As one operand they take XLA one kernel to prepare, not three.
    rows = jnp.concatenate([queries, *map(per_beam, ("key", "value"), fresh, strict=False)], axis=3)
    length = cache.length + (layer == 0).astype(np.int32) if fresh else cache.length
    attended, *written = (append_op if fresh else attention_op)(
        rows,
        cache.prompt_keys,
        cache.prompt_values,
        cache.prompt_mask,
        cache.keys,
        cache.values,
        cache.ancestry,
        length,
        layer,
        bias.astype(_checks.real_dtype(dtype)).reshape(batch, kv_heads, group, bias.shape[-1]),
        scale=1 / math.sqrt(size) if scale is None else scale,
    )
    changes = {"keys": written[0], "values": written[1], "length": length} if fresh else {}
    return attended.reshape(by_beam).reshape(query.shape).astype(query.dtype), changes


def _beams_and_group(query: jax.Array, cache: KVCache) -> tuple[int, int]:
    _, batch, kv_heads, _, beams, size = cache.keys.shape
    if query.ndim != 3 or query.shape[1] % kv_heads or query.shape[2] != size:
        raise ValueError(
            f"query must have shape [batch * beams, a multiple of {kv_heads}, {size}] for this "
            f"cache, got {query.shape}"
        )
    # With nothing to keep for each beam, a cache serves any number of them.
    if cache.capacity == 0 and batch != 0:
        beams = max(query.shape[0] // batch, 1)
    if query.shape[0] != batch * beams:
        raise ValueError(
            f"query must have batch * beams = {batch} * {beams} rows for this cache, got "
            f"{query.shape[0]}. Under beam_search, a cache with capacity belongs in the state."
        )
    return beams, query.shape[1] // kv_heads


def _appends(rows: Any, bias: Any) -> bool:
    """A key head's rows are its queries, then the key and value to append if there are any."""
    return bool(rows.shape[3] > bias.shape[2])


def _signature(rows: Any, *others: Any, scale: float) -> Signature:
    given, attended = (("item", "beams", "heads", axis, "size") for axis in ("rows", "group"))
    prompt = ("layers", "item", "heads", "prompt", "size")
    cache = ("layers", "item", "heads", "capacity", "beams", "size")
    mask, ancestry = ("item", "prompt"), ("item", "beams", "capacity")
    bias = ("item", "heads", "group", "biased")
    results = [attended, cache, cache] if _appends(rows, others[-1]) else [attended]
    return Signature(
        [given, prompt, prompt, mask, cache, cache, ancestry, (), (), bias],
        results,
        [rows.dtype] * len(results),
        independent=["item", "heads"],
    )


def _reference(
    rows: jax.Array,
    prompt_keys: jax.Array,
    prompt_values: jax.Array,
    mask: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    ancestry: jax.Array,
    length: jax.Array,
    layer: jax.Array,
    bias: jax.Array,
    *,
    scale: float,
) -> Sequence[jax.Array]:
    layers, items, _, capacity, beams, _ = keys.shape
    queries = rows[:, :, :, : bias.shape[2]]
    fresh = (rows[:, :, :, -2], rows[:, :, :, -1]) if _appends(rows, bias) else ()
    valid = (layer >= 0) & (layer < layers) & (length >= int(bool(fresh))) & (length <= capacity)
    positions = jnp.arange(capacity)

    def append(cache: jax.Array, rows: jax.Array) -> jax.Array:
        zero = np.int32(0)
        rows, start = (
            rows.swapaxes(1, 2)[None, :, :, None],
            (layer, zero, zero, length - 1, zero, zero),
        )
        kept = lax.dynamic_slice(cache, start, rows.shape)
        return lax.dynamic_update_slice(cache, jnp.where(valid, rows, kept), start)

    if fresh:
        keys, values = map(append, (keys, values), fresh, strict=True)
        ancestry = jnp.where(positions == length - 1, jnp.arange(beams)[:, None], ancestry)
    slots = ancestry.swapaxes(1, 2)[:, None, :, :, None]
    past_keys, past_values = (
        jnp.take_along_axis(x[layer], slots, 3, mode="clip") for x in (keys, values)
    )

    dot = functools.partial(jnp.einsum, preferred_element_type=bias.dtype, precision="highest")
    of_prompt = dot("ibhgs,ihps->ibhgp", queries, prompt_keys[layer])
    of_past = dot("ibhgs,ihtbs->ibhgt", queries, past_keys)
    scores = jnp.concatenate([of_prompt, of_past], axis=-1) * scale
    if bias.shape[-1]:
        scores += bias[:, None]
    filled = positions < length
    visible = jnp.concatenate([mask, jnp.broadcast_to(filled, (items, capacity))], axis=-1)
    visible = visible[:, None, None, None] & (scores != -jnp.inf)
    weights = jnp.where(visible, jax.nn.softmax(scores, where=visible), 0).astype(queries.dtype)

    on_prompt, on_past = jnp.split(weights, [mask.shape[1]], axis=-1)
    attended = dot(
        "ibhgp,ihps->ibhgs", on_prompt, jnp.where(mask[:, None, :, None], prompt_values[layer], 0)
    )
    attended += dot("ibhgt,ihtbs->ibhgs", on_past, jnp.where(filled[:, None, None], past_values, 0))
    attended = jnp.where(valid, attended, jnp.nan).astype(queries.dtype)
    return (attended, keys, values) if fresh else (attended,)


def _positions(operands: Sequence[Any]) -> int:
    return operands[1].shape[3] + operands[4].shape[3]


def _workspace(*operands: Any, scale: float) -> int:
    (items, beams, heads, _, size), group = operands[0].shape, operands[-1].shape[2]
    rest = beams, group, size, _positions(operands), operands[0].dtype.itemsize
    # Only a batch too small to fill a GPU needs any.
    small = range(1, _native.cpu.MAX_FILLED_MULTIPROCESSORS + 1)
    batches = small if jax.export.is_symbolic_dim(items) else [items]
    return max(_native.cpu.attention_workspace(batch * heads, *rest) for batch in batches)


def _refuse_derivative(*args: Any, **params: Any) -> Any:
    raise TypeError(
        "decode_attention is for inference and has no derivative. Train with "
        "jax.nn.dot_product_attention, or pass its inputs through jax.lax.stop_gradient."
    )


def _declare(name: str, aliases: dict[int, int]) -> Op:
    op = Op(
        name,
        _signature,
        _reference,
        attributes=lambda *operands, scale: {"scale": scale},
        cuda_workspace_bytes=_workspace,
        has_cuda_kernel=lambda *operands, scale: _native.cpu.attention_has_kernel(
            operands[0].shape[-1], _positions(operands), operands[0].dtype.itemsize
        ),
        aliases=aliases,
        auto_partitionable=lambda *operands, **params: False,
        follows_partitioner=True,
    )
    op.define_jvp(_refuse_derivative)
    return op


attention_op = _declare("cache_attention", {})
append_op = _declare("cache_append_attention", {4: 1, 5: 2})
