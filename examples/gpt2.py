"""GPT-2 with a KV cache, over the weights of its Hugging Face checkpoint."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Weights = dict[str, jax.Array]


def start(config: dict[str, Any], weights: Weights, ids: jax.Array, new_tokens: int) -> Any:
    """Reads `ids`, left-padded with -1. Returns the step, state and prompt for `beam_search`."""
    weights = {name.removeprefix("transformer."): value for name, value in weights.items()}
    (batch, width), heads = ids.shape, config["n_head"]
    capacity = width - 1 + new_tokens
    if capacity > config["n_positions"]:
        raise ValueError(
            f"the prompt and new tokens need {capacity} of {config['n_positions']} positions"
        )

    def linear(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, epsilon=config["layer_norm_epsilon"])
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def forward(tokens: jax.Array, state: Any) -> tuple[jax.Array, Any]:
        filled, padding, caches = state
        slots = filled + jnp.arange(tokens.shape[1])
        visible = jnp.arange(capacity) <= slots[:, None]
        visible &= jnp.arange(capacity) >= padding[:, None, None, None]
        x = weights["wte.weight"][tokens] + weights["wpe.weight"][slots - padding[:, None]]
        new_caches = []
        for layer, cache in enumerate(caches):
            name = f"h.{layer}"
            qkv = linear(f"{name}.attn.c_attn", norm(f"{name}.ln_1", x))
            q, *new = jnp.split(
                qkv.reshape(*tokens.shape, 3 * heads, x.shape[-1] // heads), 3, axis=2
            )
            keys, values = (
                lax.dynamic_update_slice_in_dim(old, part, filled, axis=1)
                for old, part in zip(cache, new, strict=True)
            )
            attended = jax.nn.dot_product_attention(q, keys, values, mask=visible)
            x += linear(f"{name}.attn.c_proj", attended.reshape(x.shape))
            hidden = linear(f"{name}.mlp.c_fc", norm(f"{name}.ln_2", x))
            x += linear(f"{name}.mlp.c_proj", jax.nn.gelu(hidden, approximate=True))
            new_caches.append((keys, values))
        return x, (filled + tokens.shape[1], padding, new_caches)

    def step(tokens: jax.Array, state: Any) -> tuple[jax.Array, Any]:
        x, state = forward(tokens[:, None], state)
        return norm("ln_f", x[:, 0]) @ weights["wte.weight"].T, state

    empty = jnp.zeros((batch, capacity, heads, config["n_embd"] // heads))
    state = jnp.int32(0), (ids < 0).sum(axis=1), [(empty, empty)] * config["n_layer"]
    if width > 1:
        _, state = forward(ids[:, :-1], state)
    return step, state, ids
