"""The example program, on real models. The first run downloads about 800 MB."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import recorded

pytestmark = pytest.mark.models
GENERATE = Path(__file__).parents[1] / "examples" / "generate.py"


def generate(*args):
    return subprocess.run([sys.executable, GENERATE, *args], capture_output=True, text=True)


def batches():
    """Recorded prompts that share a model and options."""
    grouped = {}
    for model in ("google-t5/t5-small", "openai-community/gpt2"):
        for args, expect in recorded("models", model):
            options = {"model": model} | {k: v for k, v in args.items() if "prompt" not in k}
            flags = " ".join(f"--{k.replace('_', '-')}={v}".lower() for k, v in options.items())
            grouped.setdefault(flags, []).append((args["prompt"], expect))
    return [pytest.param(flags, cases, id=flags) for flags, cases in grouped.items()]


@pytest.mark.parametrize(("flags", "cases"), batches())
def test_a_ragged_batch_gives_the_recorded_tokens(flags, cases):
    done = generate("--json", *flags.split(), *(prompt for prompt, _ in cases))
    assert done.returncode == 0, done.stderr
    for line, (_, expect) in zip(done.stdout.splitlines(), cases, strict=True):
        got = json.loads(line)
        assert (got["sequences"], got["text"]) == (expect["sequences"], expect["text"])
        np.testing.assert_allclose(got["scores"], expect["scores"], atol=1e-4)


def test_with_no_arguments_it_translates():
    assert "Die Fähre" in generate().stdout


def test_a_bad_option_is_named_without_a_traceback():
    done = generate("--num-beams=0")
    assert done.returncode == 2 and "num_beams must be at least 1" in done.stderr
    assert "Traceback" not in done.stderr
