"""Times whole searches over transformer decoders, in wall milliseconds a token."""

import argparse
import functools
import importlib.util
import os
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy import torch
lazy import transformers

from bench import report, timing
from bench.decoders import FORMS, Inputs, Model, Workload, input_shapes

GPT2 = Model("GPT-2 small", 12, 12, 12, 64, 3072, 50257)
WHISPER = Model("Whisper small", 12, 12, 12, 64, 3072, 51865, frames=1500)
LLAMA = Model("Llama 1B", 16, 32, 8, 64, 8192, 128256, gated=True)
# With the target on an H100. The others' is Bare plus half of what Masked spends above it.
WORKLOADS = {
    Workload(GPT2, 1, 4, 32): 0.40,
    Workload(GPT2, 32, 4, 32): 0.62,
    Workload(GPT2, 8, 8, 512): 0.52,
    Workload(GPT2, 32, 4, 512): 0.85,
    Workload(WHISPER, 8, 5, 4): None,
    Workload(LLAMA, 8, 4, 512): None,
}


def name_of(work: Workload) -> str:
    return f"{work.model.name}, batch {work.batch}, {work.beams} beams, prompt {work.prompt}"


@functools.partial(jax.jit, static_argnums=(1, 2))
def _normal(seed: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return (0.05 * jax.random.normal(jax.random.key(seed, impl="rbg"), shape)).astype(dtype)


def random_inputs(shapes: Inputs) -> Inputs:
    leaves, structure = jax.tree.flatten(shapes)
    return jax.tree.unflatten(
        structure, [_normal(i, x.shape, x.dtype) for i, x in enumerate(leaves)]
    )


def compile_form(work: Workload, name: str, dtype: Any) -> Any:
    shapes = input_shapes(work, dtype)
    shapes = jax.eval_shape(Inputs.stacked, shapes) if name == "jaxops" else shapes
    return jax.jit(functools.partial(FORMS[name], work)).lower(shapes).compile()


@functools.cache
def _transformers_gpt2() -> Any:
    with torch.device("cuda"):
        return transformers.GPT2LMHeadModel(transformers.GPT2Config()).bfloat16().eval()


def transformers_seconds(work: Workload) -> float:
    """Unlike the others, this includes reading the prompt."""
    ids = torch.randint(GPT2.vocab - 1, (work.batch, work.prompt), device="cuda")

    def generate() -> None:
        limits = {"max_new_tokens": work.steps, "min_new_tokens": work.steps, "pad_token_id": 0}
        _transformers_gpt2().generate(ids, attention_mask=ids >= 0, num_beams=work.beams, **limits)
        torch.cuda.synchronize()

    # The first run meets each length for the first time.
    return timing.best_seconds(generate, runs=2)


def measure(
    work: Workload, programs: dict[str, Any], dtype: Any, with_torch: bool
) -> dict[str, Any]:
    inputs = random_inputs(input_shapes(work, dtype))
    stacked = jax.jit(Inputs.stacked)(inputs)
    calls = {
        name: functools.partial(program, stacked if name == "jaxops" else inputs)
        for name, program in programs.items()
    }
    scores = {name: np.asarray(call()).mean() for name, call in calls.items()}
    # Rounding sends 16-bit searches down different paths, which end at similar scores.
    for name in scores.keys() - {"Bare"}:
        np.testing.assert_allclose(scores[name], scores["jaxops"], rtol=0.1, err_msg=name)
    times = {name: timing.best_seconds(call, 2) for name, call in calls.items()}
    if with_torch and work.model == GPT2:
        times["transformers"] = transformers_seconds(work)
    given = sum(x.nbytes for x in jax.tree.leaves((inputs.prompt, inputs.source)))
    return {
        "case": name_of(work),
        "milliseconds": {name: 1e3 * total / work.steps for name, total in times.items()},
        "megabytes": {
            name: (given + program.memory_analysis().temp_size_in_bytes) / 1e6
            for name, program in programs.items()
        },
        "target": WORKLOADS[work],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.decoding", description=__doc__)
    parser.add_argument("names", nargs="?", default="", help="a regular expression for case names")
    report.add_json_option(parser)
    args = parser.parse_args()
    works = [work for work in WORKLOADS if re.search(args.names, name_of(work))]
    dtype = jnp.bfloat16 if timing.on_gpu() else np.float32
    with_torch = timing.on_gpu() and bool(importlib.util.find_spec("transformers"))

    # Everything is compiled first, so that nothing else runs while timing.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [
            {name: pool.submit(compile_form, work, name, dtype) for name in FORMS} for work in works
        ]
    results = (
        measure(work, {name: each.result() for name, each in job.items()}, dtype, with_torch)
        for work, job in zip(works, jobs, strict=True)
    )
    report.publish(report.print_milliseconds(results, [*FORMS, "transformers"]), args.json)


if __name__ == "__main__":
    main()
