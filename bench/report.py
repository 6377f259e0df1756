"""The table rows and JSON that every benchmark prints."""

import json
import os
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from bench import timing
from jaxops import _native


def device() -> str:
    if timing.on_gpu():
        return str(jax.devices()[0].device_kind)
    return f"{len(os.sched_getaffinity(0))} CPU cores, {_native.cpu.instruction_set()}"


def row(name: str, cells: Iterable[str], width: int = 10) -> str:
    return f"{name:<62}" + "".join(f"{cell:>{width}}" for cell in cells)


def publish(results: list[dict[str, Any]], path: Path | None) -> None:
    versions = {name: metadata.version(name) for name in ("jaxops", "jax")}
    text = json.dumps({"device": device(), "versions": versions, "results": results})
    if path:
        path.write_text(text + "\n")
    else:
        print(text)
