"""Times jaxops beside stock JAX, expert JAX, PyTorch and the memory floor."""

import argparse
import re
import statistics
from typing import Any

from bench import activations, bert, movement, report, runner, search, selection, sweep, timing

FAMILIES = selection, activations, movement
SUITES = {
    "targets": lambda gpu, seed: [case for family in FAMILIES for case in family.targets(gpu)],
    "calls": lambda gpu, seed: [case for family in FAMILIES for case in family.other_calls(gpu)],
    "patterns": lambda gpu, seed: selection.hard_patterns(gpu),
    "top-k-sweep": selection.top_k_sweep,
    "softmax-sweep": activations.row_lengths,
    "bert": bert.cases,
    "search": search.cases,
    "sweep": sweep.cases,
    "growth": sweep.growth,
}
COLUMNS = "jaxops", "stock", "best JAX", "torch", "floor", "speed-up", "target"


def format_result(result: dict[str, Any], gpu: bool) -> str:
    peers = dict(result["peers"])
    torch = peers.pop("torch", None)
    best_jax = min(peers.values(), default=None)
    times = result["jaxops"], peers.get("stock"), best_jax, torch, result["floor"]
    speedup, target = result["speedup"], result["target"]
    cells = ["-" if us is None else f"{us:.1f}" for us in times]
    cells += [
        f"{speedup:.2f}x" if speedup else "-",
        f"{target:g}{'' if gpu else 'x'}" if target else "-",
    ]
    missed = target and (result["jaxops"] > target if gpu else speedup and speedup < target)
    return report.row(result["case"], cells) + ("  missed" if missed else "")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("names", nargs="?", default="", help="a regular expression for case names")
    parser.add_argument("--suite", choices=SUITES, nargs="+", default=["targets"])
    parser.add_argument("--seed", type=int, default=0, help="for the shapes of a sweep")
    parser.add_argument(
        "--no-peers", action="store_true", help="check answers, but time jaxops only"
    )
    report.add_json_option(parser)
    args = parser.parse_args()

    gpu = timing.on_gpu()
    cases = [case for suite in args.suite for case in SUITES[suite](gpu, args.seed)]
    cases = [case for case in cases if re.search(args.names, case.name)]
    if not cases:
        parser.error(f"no case's name matches {args.names!r}")
    print(report.row(f"microseconds on {report.device()}", COLUMNS))
    results = []
    for result in runner.run(cases, not args.no_peers):
        print(format_result(result, gpu), flush=True)
        results.append(result)
    if not args.no_peers:
        mean = statistics.geometric_mean(result["speedup"] for result in results)
        print(f"geometric mean of the speed-ups over the best peer: {mean:.2f}x")

    report.publish(results, args.json)


if __name__ == "__main__":
    main()
