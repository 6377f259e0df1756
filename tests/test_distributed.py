"""Searches on two `jax.distributed` processes."""

import functools
import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from op_table import RULES
from support import largest_collective
from test_sharded_decoding import search, search_args

decode = functools.partial(search, **RULES)
ARGS = search_args(np.random.default_rng(0), 1000)
# The arguments' specs, the most elements that a collective may hold, and a kernel that must run.
LAYOUTS = {
    "batch": ((P(), P("x"), P("x")), 1, "jaxops_cache_append_attention"),
    "vocabulary": ((P(None, "x"), P(), P()), 4 * 4 * (6 + 3 * 3), "jaxops_beam_search_step"),
}


PROCESS = """
import jax
jax.distributed.initialize(
    "{address}", 2, {index}, cluster_detection_method="deactivate",
    coordinator_bind_address="{address}",
)
import test_distributed
test_distributed.print_searches()
"""


def print_searches():
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((4,), ("x",), (kind,))
        for layout, (specs, _, kernel) in LAYOUTS.items():
            args = jax.device_put(ARGS, tuple(NamedSharding(mesh, spec) for spec in specs))
            with jax.set_mesh(mesh):
                compiled = jax.jit(decode).lower(*args).compile()
                sequences = jax.jit(lambda x: x, out_shardings=P())(compiled(*args).sequences)
            text = compiled.as_text()
            found = sequences.tolist(), largest_collective(text), kernel in text
            print(json.dumps([layout, *found]))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="compares with tokens from a CPU")
def test_two_processes_give_the_tokens_of_one_device():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", PROCESS.format(address=address, index=index)],
            cwd=os.path.dirname(__file__),
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"},
        )
        for index in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    lines = [json.loads(line) for line in "".join(outputs).splitlines() if line.startswith('["')]
    assert len(lines) == 8
    want = decode(*ARGS).sequences.tolist()
    for layout, sequences, exchanged, native in lines:
        assert sequences == want and native
        assert 0 < exchanged <= LAYOUTS[layout][1]
