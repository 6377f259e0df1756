"""Times the example models on a CPU beside transformers and CTranslate2, in milliseconds a token.

All three use the same float32 weights, include reading the prompt, and must give the same tokens.
"""

import argparse
import collections
import functools
import importlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import ctranslate2
import jax
import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download

import jaxops
from bench import report, timing

MODELS = {"t5": "google-t5/t5-small", "gpt2": "openai-community/gpt2"}
BATCHES, BEAMS, STEPS = (1, 8), 4, 32
PROMPT = (
    "translate English to German: The {} ferry leaves the harbour at seven, and because the road "
    "along the coast is closed for repairs, you should allow at least one more hour to get there."
)
WORDS = "first", "last", "old", "new", "small", "large", "early", "next"
COLUMNS = "jaxops", "of it matmul", "transformers", "CTranslate2"


def with_jaxops(kind: str, ids: np.ndarray) -> timing.Call:
    config = json.loads(Path(hf_hub_download(MODELS[kind], "config.json")).read_text())
    model = importlib.import_module(kind)

    @jax.jit
    def search(weights: Any, ids: jax.Array) -> jax.Array:
        limits: dict[str, Any] = {"min_new_tokens": STEPS, "max_new_tokens": STEPS}
        return jaxops.beam_search(
            *model.start(config, weights, ids, STEPS),
            num_beams=BEAMS,
            eos_id=config["eos_token_id"],
            **limits,
        ).sequences[:, 0]

    weights = model.load(hf_hub_download(MODELS[kind], "model.safetensors"))
    return functools.partial(search, weights, ids)


def with_transformers(kind: str, ids: np.ndarray) -> timing.Call:
    loader = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.GPT2LMHeadModel
    model, tensor = loader.from_pretrained(MODELS[kind]), torch.from_numpy(ids)
    options = {"min_new_tokens": STEPS, "max_new_tokens": STEPS, "pad_token_id": 0}
    return lambda: model.generate(tensor, attention_mask=tensor >= 0, num_beams=BEAMS, **options)[
        :, -STEPS:
    ].numpy()


def with_ctranslate2(kind: str, ids: np.ndarray, tokenizer: Any) -> timing.Call:
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(MODELS[kind]).convert(folder, force=True)
        loader = ctranslate2.Translator if kind == "t5" else ctranslate2.Generator
        model = loader(folder, compute_type="float32", intra_threads=torch.get_num_threads())
    prompts = [tokenizer.convert_ids_to_tokens(row) for row in ids.tolist()]

    def translate() -> Any:
        limits = {"min_decoding_length": STEPS, "max_decoding_length": STEPS}
        found = model.translate_batch(prompts, beam_size=BEAMS, **limits)
        return [tokenizer.convert_tokens_to_ids(each.hypotheses[0]) for each in found]

    def generate() -> Any:
        limits = {"min_length": STEPS, "max_length": STEPS, "include_prompt_in_result": False}
        found = model.generate_batch(prompts, beam_size=BEAMS, **limits)
        return [each.sequences_ids[0] for each in found]

    return translate if kind == "t5" else generate


def matmul_share(call: timing.Call) -> float:
    """The share of matrix products in the time of all XLA's ops, from its profiler."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(call())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    spent: dict[bool, float] = collections.defaultdict(float)
    for event in (e for plane in profile.planes for line in plane.lines for e in line.events):
        if "hlo_op" in dict(event.stats) and not event.name.startswith(("while", "call", "end:")):
            spent[event.name.startswith(("dot", "ynn"))] += event.duration_ns
    return spent[True] / sum(spent.values())


def measure(kind: str, batch: int) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[kind])
    ids = np.array(tokenizer([PROMPT.format(word) for word in WORDS[:batch]]).input_ids)
    calls = {
        "jaxops": with_jaxops(kind, ids),
        "transformers": with_transformers(kind, ids),
        "CTranslate2": with_ctranslate2(kind, ids, tokenizer),
    }
    tokens = {name: np.asarray(call()) for name, call in calls.items()}
    for name, found in tokens.items():
        np.testing.assert_array_equal(found, tokens["jaxops"], err_msg=name)
    times = {name: 1e3 * timing.best_seconds(call, 3) / STEPS for name, call in calls.items()}
    times["of it matmul"] = times["jaxops"] * matmul_share(calls["jaxops"])
    return {"case": f"{MODELS[kind]}, batch {batch}, {BEAMS} beams", "milliseconds": times}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.pretrained", description=__doc__)
    report.add_json_option(parser)
    args = parser.parse_args()
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    jax.config.update("jax_platforms", "cpu")
    results = (measure(kind, batch) for kind in MODELS for batch in BATCHES)
    report.publish(report.print_milliseconds(results, COLUMNS), args.json)


if __name__ == "__main__":
    main()
