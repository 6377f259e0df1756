"""The original T5 with a KV cache, over the weights of its Hugging Face checkpoint."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from layers import Weights, product
from safetensors.flax import load_file

import jaxops

load = load_file


def distance_buckets(distance: np.ndarray, buckets: int, far: int = 128) -> np.ndarray:
    """Half the buckets are exact distances. The rest grow geometrically up to `far`."""
    exact = buckets // 2
    growth = np.log(np.maximum(distance, 1) / exact) / np.log(far / exact)
    wide = np.minimum(exact + (growth * (buckets - exact) + 1e-9).astype(int), buckets - 1)
    return np.where(distance < exact, distance, wide)


def start(config: dict[str, Any], weights: Weights, ids: jax.Array, new_tokens: int) -> Any:
    """Encodes `ids`, padded with -1. Returns the step, state and prompt for `beam_search`."""
    if config.get("feed_forward_proj", "relu") != "relu":
        raise ValueError("only the original T5 is supported, not its gated variants")
    (batch, width), heads, head_size = ids.shape, config["num_heads"], config["d_kv"]
    buckets, embedding = config["relative_attention_num_buckets"], weights["shared.weight"]

    def linear(name: str, x: jax.Array) -> jax.Array:
        return product(weights[f"{name}.weight"], x)

    def norm(name: str, x: jax.Array) -> jax.Array:
        square = jnp.mean(x * x, axis=-1, keepdims=True)
        return x * lax.rsqrt(square + config["layer_norm_epsilon"]) * weights[f"{name}.weight"]

    def project(name: str, parts: str, x: jax.Array) -> list[jax.Array]:
        return [linear(f"{name}.{p}", x).reshape(*x.shape[:-1], heads, head_size) for p in parts]

    def merge(name: str, attended: jax.Array) -> jax.Array:
        return linear(f"{name}.o", attended.reshape(*attended.shape[:-2], heads * head_size))

    def feed_forward(name: str, x: jax.Array) -> jax.Array:
        hidden = linear(f"{name}.DenseReluDense.wi", norm(f"{name}.layer_norm", x))
        return linear(f"{name}.DenseReluDense.wo", jax.nn.relu(hidden))

    def position_bias(stack: str, bucket: np.ndarray) -> jax.Array:
        table = weights[f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
        return table[bucket].transpose(2, 0, 1)

    ahead = np.arange(width) - np.arange(width)[:, None]
    bias = position_bias(
        "encoder", distance_buckets(abs(ahead), buckets // 2) + (ahead > 0) * (buckets // 2)
    )
    x, mask = embedding[ids], (ids >= 0)[:, None, None, :]
    for layer in range(config["num_layers"]):
        name = f"encoder.block.{layer}.layer"
        q, k, v = project(f"{name}.0.SelfAttention", "qkv", norm(f"{name}.0.layer_norm", x))
        x += merge(
            f"{name}.0.SelfAttention", jax.nn.dot_product_attention(q, k, v, bias, mask, scale=1.0)
        )
        x += feed_forward(f"{name}.1", x)
    encoded = norm("encoder.final_layer_norm", x)

    names = [f"decoder.block.{layer}.layer" for layer in range(config["num_layers"])]
    keys, values = zip(
        *(project(f"{name}.1.EncDecAttention", "kv", encoded) for name in names), strict=True
    )
    source = jaxops.kv_cache(keys, values, mask=ids >= 0)
    behind = np.maximum(np.arange(new_tokens)[:, None] - np.arange(new_tokens), 0)
    biases = position_bias("decoder", distance_buckets(behind, buckets))

    def step(tokens: jax.Array, state: Any) -> tuple[jax.Array, Any]:
        position, cache = state
        x, bias = embedding[tokens], biases[:, position]
        for layer, name in enumerate(names):
            q, k, v = project(f"{name}.0.SelfAttention", "qkv", norm(f"{name}.0.layer_norm", x))
            attended, cache = jaxops.decode_attention(
                q, cache, k, v, layer=layer, scale=1, bias=bias
            )
            x += merge(f"{name}.0.SelfAttention", attended)
            (q,) = project(f"{name}.1.EncDecAttention", "q", norm(f"{name}.1.layer_norm", x))
            attended, _ = jaxops.decode_attention(q, source, layer=layer, scale=1)
            x += merge(f"{name}.1.EncDecAttention", attended)
            x += feed_forward(f"{name}.2", x)
        x = norm("decoder.final_layer_norm", x) * config["d_model"] ** -0.5
        return product(embedding, x), (position + 1, cache)

    nothing = jnp.zeros((len(names), batch, 0, heads, head_size))
    state = jnp.int32(0), jaxops.kv_cache(nothing, nothing, capacity=new_tokens)
    return step, state, jnp.full((batch, 1), config["decoder_start_token_id"])
