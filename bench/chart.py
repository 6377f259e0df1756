"""Draws the README's chart from the H100 results in bench/results."""

import json
from pathlib import Path
from typing import Any

from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
SEARCHES = {
    "GPT-2 small, batch 1, 4 beams, prompt 32": "Search: GPT-2, batch 1, prompt 32",
    "GPT-2 small, batch 32, 4 beams, prompt 512": "Search: GPT-2, batch 32, prompt 512",
    "Whisper small, batch 8, 5 beams, prompt 4": "Search: Whisper small, batch 8",
    "Llama 1B, batch 8, 4 beams, prompt 512": "Search: Llama 1B, batch 8, prompt 512",
}
OPS = (
    "beam_search_step 8x4x50257 float32",
    "top_k 64x128256 float32 k=50",
    "sequence_expand 4194304x1 float32",
    "softmax 1024x50257 float32",
    "gelu 32768x3072 bfloat16",
    "gather 65536x768 bfloat16",
)


def results(name: str) -> dict[str, Any]:
    stored = json.loads((ROOT / "bench" / "results" / f"h100-{name}.json").read_text())
    return {result["case"]: result for result in stored["results"]}


def speedups() -> dict[str, tuple[float, float]]:
    """Over the usual JAX, and over the fastest peer."""
    searches, ops, rows = results("decoding"), results("targets"), {}
    for case, label in SEARCHES.items():
        times = searches[case]["milliseconds"]
        rows[label] = times["Gather"] / times["jaxops"], times["Masked"] / times["jaxops"]
    for case in OPS:
        rows[case] = ops[case]["peers"]["stock"] / ops[case]["jaxops"], ops[case]["speedup"]
    return rows


def main() -> None:
    rows = speedups()
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jaxops"})
    figure, axes = pyplot.subplots(figsize=(8.5, 5), layout="constrained")
    peers = {"over the usual JAX": "#9db8d9", "over the best of expert JAX and PyTorch": "#1f4e8c"}
    for i, (peer, colour) in enumerate(peers.items()):
        places = [row + 0.4 * i - 0.2 for row in range(len(rows))]
        widths = [ratios[i] - 1 for ratios in rows.values()]
        bars = axes.barh(places, widths, 0.38, left=1, color=colour, label=peer)
        axes.bar_label(bars, [f"{width + 1:.1f}x" for width in widths], padding=3, fontsize=8)
    axes.set(xscale="log", xlim=(1, 120), xlabel="Speed-up on an H100, log scale")
    axes.set_xticks(
        [1, 2, 5, 10, 20, 50, 100], labels=[f"{x}x" for x in (1, 2, 5, 10, 20, 50, 100)]
    )
    axes.set_yticks(range(len(rows)), labels=rows)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(ROOT / "docs" / "speedups.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
