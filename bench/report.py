"""The table rows and JSON that every benchmark prints."""

import argparse
import json
import os
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from bench import timing
from jaxops import _native

type Result = dict[str, Any]


def device() -> str:
    if timing.on_gpu():
        return str(jax.devices()[0].device_kind)
    return f"{len(os.sched_getaffinity(0))} CPU cores, {_native.cpu.instruction_set()}"


def row(name: str, cells: Iterable[str], width: int = 10) -> str:
    return f"{name:<62}" + "".join(f"{cell:>{width}}" for cell in cells)


def print_milliseconds(results: Iterable[Result], columns: Sequence[str]) -> list[Result]:
    """Prints each result as it comes, and returns them all."""
    print(row(f"milliseconds a token on {device()}", columns, 13))
    printed = []
    for result in results:
        times = result["milliseconds"]
        cells = (f"{times[name]:.3f}" if name in times else "-" for name in columns)
        print(row(result["case"], cells, 13), flush=True)
        printed.append(result)
    return printed


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, help="write the JSON here instead of printing it")


def publish(results: list[Result], path: Path | None) -> None:
    versions = {name: metadata.version(name) for name in ("jaxops", "jax")}
    text = json.dumps({"device": device(), "versions": versions, "results": results})
    if path:
        path.write_text(text + "\n")
    else:
        print(text)
