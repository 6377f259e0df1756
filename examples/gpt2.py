"""GPT-2 with a KV cache, over the weights of its Hugging Face checkpoint."""

from typing import Any

import jax
import jax.numpy as jnp
from layers import Weights, product
from safetensors.flax import load_file

import jaxops


def load(path: str) -> Weights:
    """The checkpoint holds the blocks' matrices as `[inputs, outputs]`."""
    weights = {name.removeprefix("transformer."): x for name, x in load_file(path).items()}
    return {name: x.T if ".c_" in name else x for name, x in weights.items()}


def start(config: dict[str, Any], weights: Weights, ids: jax.Array, new_tokens: int) -> Any:
    """Reads `ids`, left-padded with -1. Returns the step, state and prompt for `beam_search`."""
    width, heads, layers = ids.shape[1], config["n_head"], range(config["n_layer"])
    if (needed := width - 1 + new_tokens) > config["n_positions"]:
        raise ValueError(
            f"the prompt and new tokens need {needed} of {config['n_positions']} positions"
        )

    def linear(name: str, x: jax.Array) -> jax.Array:
        return product(weights[f"{name}.weight"], x) + weights[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, epsilon=config["layer_norm_epsilon"])
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def embed(tokens: jax.Array, positions: jax.Array) -> jax.Array:
        return weights["wte.weight"][tokens] + weights["wpe.weight"][positions]

    def project(layer: int, x: jax.Array) -> list[jax.Array]:
        qkv = linear(f"h.{layer}.attn.c_attn", norm(f"h.{layer}.ln_1", x))
        return jnp.split(qkv.reshape(*x.shape[:-1], 3 * heads, x.shape[-1] // heads), 3, axis=-2)

    def finish(layer: int, x: jax.Array, attended: jax.Array) -> jax.Array:
        x += linear(f"h.{layer}.attn.c_proj", attended.reshape(x.shape))
        hidden = linear(f"h.{layer}.mlp.c_fc", norm(f"h.{layer}.ln_2", x))
        return x + linear(f"h.{layer}.mlp.c_proj", jax.nn.gelu(hidden, approximate=True))

    def step(tokens: jax.Array, state: Any) -> tuple[jax.Array, Any]:
        positions, cache = state
        x = embed(tokens, positions)
        for layer in layers:
            query, key, value = project(layer, x)
            attended, cache = jaxops.decode_attention(query, cache, key, value, layer=layer)
            x = finish(layer, x, attended)
        return product(weights["wte.weight"], norm("ln_f", x)), (positions + 1, cache)

    # The cache starts with all of the prompt but its last token.
    real = ids[:, :-1] >= 0
    x, keys, values = embed(ids[:, :-1], real.cumsum(axis=1) - 1), [], []
    for layer in layers:
        query, key, value = project(layer, x)
        keys.append(key)
        values.append(value)
        if width > 1:
            mask = real[:, None, None, :]
            x = finish(
                layer, x, jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=True)
            )
    cache = jaxops.kv_cache(keys, values, capacity=new_tokens, mask=real)
    return step, (real.sum(axis=1), cache), ids
