"""Beam search on a pretrained T5 or GPT-2, in plain JAX with jaxops.

python examples/generate.py "translate English to French: Good morning."
python examples/generate.py --model openai-community/gpt2 --num-beams=5 "In 1969,"
"""

import argparse
import json
from pathlib import Path
from typing import Any

import gpt2
import jax
import t5
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import jaxops

MODELS = {"t5": t5, "gpt2": gpt2}
SENTENCE = "translate English to German: The ferry leaves at seven, so please do not be late."


def early_stopping(text: str) -> bool | str:
    return {"true": True, "false": False}.get(text.lower(), text)


def token_ids(text: str) -> list[int]:
    return [int(token) for token in text.split(",") if token]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=[SENTENCE], metavar="PROMPT")
    parser.add_argument("--model", default="google-t5/t5-small", help="or openai-community/gpt2")
    parser.add_argument("--json", action="store_true", help="print one JSON line for each prompt")
    search = parser.add_argument_group("options of jaxops.beam_search")
    search.add_argument("--num-beams", type=int, default=4)
    search.add_argument("--max-new-tokens", type=int, default=48)
    search.add_argument("--num-return-sequences", type=int, default=1)
    search.add_argument("--length-penalty", type=float, default=1.0)
    search.add_argument(
        "--early-stopping", type=early_stopping, default=False, metavar="{true,false,never}"
    )
    search.add_argument("--eos-id", type=int, help="the model's own by default")
    search.add_argument("--pad-id", type=int, default=0)
    search.add_argument("--min-new-tokens", type=int, default=0)
    search.add_argument("--no-repeat-ngram-size", type=int, default=0)
    search.add_argument("--repetition-penalty", type=float, default=1.0)
    search.add_argument("--suppress-tokens", type=token_ids, default=(), metavar="ID,ID,...")
    return parser


def generate(name: str, prompts: list[str], options: dict[str, Any]) -> list[dict[str, Any]]:
    config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
    if config.get("model_type") not in MODELS:
        raise ValueError(f"--model must be a T5 or a GPT-2, got a {config.get('model_type')}")
    model = MODELS[config["model_type"]]
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")).compile()
    weights = model.load(hf_hub_download(name, "model.safetensors"))
    if options["eos_id"] is None:
        options = options | {"eos_id": config["eos_token_id"]}

    @jax.jit
    def search(weights: Any, ids: jax.Array) -> jaxops.BeamSearchResult:
        step, state, prompt = model.start(config, weights, ids, max(options["max_new_tokens"], 1))
        return jaxops.beam_search(step, state, prompt, **options)

    encoded = [tokenizer.encode(prompt).ids or [config["eos_token_id"]] for prompt in prompts]
    width = max(map(len, encoded))
    padded = jax.numpy.array([[-1] * (width - len(ids)) + ids for ids in encoded])
    # GPUs otherwise multiply float32 in fewer bits, which can change close choices.
    with jax.default_matmul_precision("highest"):
        found = jax.device_get(search(weights, padded))

    results = []
    for rows, scores, lengths in zip(*found, strict=True):
        sequences = [row[:length].tolist() for row, length in zip(rows, lengths, strict=True)]
        text = [tokenizer.decode(ids) for ids in sequences]
        results.append({"sequences": sequences, "text": text, "scores": scores.tolist()})
    return results


def main() -> None:
    parser = make_parser()
    options = vars(parser.parse_args())
    name, prompts, as_json = (options.pop(key) for key in ("model", "prompts", "json"))
    try:
        results = generate(name, prompts, options)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for prompt, result in zip(prompts, results, strict=True):
        if as_json:
            print(json.dumps(result))
            continue
        print(prompt)
        for text, score in zip(result["text"], result["scores"], strict=True):
            print(f"  {score:7.3f}  {text!r}")


if __name__ == "__main__":
    main()
