"""A BERT-base encoder layer on padded batches, with jaxops' activations and with jax.nn's."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from bench.case import Case, Function, label

WIDTH, HEADS, HIDDEN = 768, 12, 3072
WEIGHTS = (WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, HIDDEN), (HIDDEN, WIDTH)


def layer(fast: bool, x: jax.Array, lengths: jax.Array, *parameters: jax.Array) -> jax.Array:
    (qkv, out, up, down), biases = parameters[:4], parameters[4:]
    batch, tokens, _ = x.shape
    q, k, v = (x @ qkv + biases[0]).reshape(batch, tokens, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
    logits, length = (q / 8) @ k.swapaxes(2, 3), lengths[:, None, None]
    if fast:
        weights = jaxops.softmax(logits, length=length)
    else:
        weights = jax.nn.softmax(logits, where=jnp.arange(tokens) < length[..., None])
    x = jax.nn.standardize(x + (weights @ v).swapaxes(1, 2).reshape(x.shape) @ out + biases[1])
    if fast:
        hidden = jaxops.gelu(x @ up, bias=biases[2])
    else:
        hidden = jax.nn.gelu(x @ up + biases[2], approximate=False)
    return jax.nn.standardize(x + hidden @ down + biases[3])


def training(forward: Function) -> Function:
    """The mean output's gradient in the input and in every parameter."""

    def loss(*args: jax.Array) -> jax.Array:
        return jnp.sin(forward(*args).astype(np.float32)).mean()

    return jax.grad(loss, (0, *range(2, 10)))


def encoder_layer(batch: int, tokens: int, dtype: Any, trains: bool) -> Case:
    def make_args(rng: np.random.Generator) -> list[np.ndarray]:
        shapes = [*WEIGHTS, *(shape[1:] for shape in WEIGHTS)]
        x = rng.standard_normal((batch, tokens, WIDTH), np.float32).astype(dtype)
        lengths = rng.integers(tokens // 4, tokens + 1, batch, np.int32)
        return [x, lengths, *((0.03 * rng.standard_normal(s)).astype(dtype) for s in shapes)]

    ours, stock = (functools.partial(layer, fast) for fast in (True, False))
    return Case(
        label("bert layer", (batch, tokens), dtype, "training" if trains else "inference"),
        make_args,
        ours=training(ours) if trains else ours,
        stock=training(stock) if trains else stock,
        floor_bytes=sum(a * b for a, b in WEIGHTS) * np.dtype(dtype).itemsize,
        tolerance=1e-4 if dtype == np.float32 else 0.1,
    )


def cases(gpu: bool, seed: int) -> list[Case]:
    batch, dtype = (64, jnp.bfloat16) if gpu else (1, np.float32)
    return [encoder_layer(batch, n, dtype, trains) for n in (128, 512) for trains in (False, True)]
