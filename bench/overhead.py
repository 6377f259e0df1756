"""Times an eager call on tiny arrays beside a jitted `jnp` call, and the import beside JAX's."""

import argparse
import subprocess
import sys
import timeit

import jax
import jax.numpy as jnp

import jaxops
from bench import report, timing

IMPORT = "import jax, time; t = time.perf_counter(); import jaxops; print(time.perf_counter() - t)"


def eager_calls() -> dict[str, timing.Call]:
    x, scores, counts = jnp.ones((4, 16)), jnp.ones(4), jnp.ones(4, int)
    tree, offsets = jnp.zeros((3, 2, 4), int), jnp.arange(5)
    query, keys = jnp.ones((1, 2, 16)), jnp.ones((1, 3, 2, 16))
    cache, negative = jaxops.kv_cache(keys, keys), jax.jit(jnp.negative)
    return {
        "jitted jnp.negative": lambda: negative(x),
        "top_k": lambda: jaxops.top_k(x, 2),
        "beam_search_step": lambda: jaxops.beam_search_step(x, scores),
        "beam_search_decode": lambda: jaxops.beam_search_decode(tree, tree),
        "decode_attention": lambda: jaxops.decode_attention(query, cache),
        "gather": lambda: jaxops.gather(x, counts),
        "softmax": lambda: jaxops.softmax(x),
        "gelu": lambda: jaxops.gelu(x),
        "expand": lambda: jaxops.expand(x, (2, 1)),
        "sequence_expand": lambda: jaxops.sequence_expand(x, counts),
        "expanded_offsets": lambda: jaxops.expanded_offsets(counts, offsets),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.overhead", description=__doc__)
    report.add_json_option(parser)
    args = parser.parse_args()
    times = timing.best_in_turns(
        eager_calls(), lambda call: timeit.timeit(call, number=200) / 200, rounds=200
    )
    times["import, after JAX's"] = min(
        float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(3)
    )
    print(f"microseconds on {report.device()}")
    for name, seconds in times.items():
        print(report.row(name, [f"{1e6 * seconds:.1f}"]))
    report.publish([{"case": name, "jaxops": 1e6 * s} for name, s in times.items()], args.json)


if __name__ == "__main__":
    main()
