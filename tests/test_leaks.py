import gc
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from op_table import RULES, TREE

import jaxops

STATM = Path("/proc/self/statm")


def step(tokens, cache):
    x = jnp.sin(tokens[:, None, None] + jnp.arange(8.0))
    attended, cache = jaxops.decode_attention(x, cache, x, x)
    return attended[:, 0], cache


def memory_in_use():
    gc.collect()
    on_device = (jax.devices()[0].memory_stats() or {}).get("bytes_in_use", 0)
    return int(STATM.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") + on_device


@pytest.mark.skipif(not STATM.exists(), reason="reads Linux's count of resident pages")
@pytest.mark.skipif(
    "ASAN_OPTIONS" in os.environ, reason="AddressSanitizer holds on to freed memory"
)
def test_ten_thousand_searches_leak_no_memory():
    cache, prompt = jaxops.kv_cache(*jnp.ones((2, 2, 3, 1, 8)), capacity=5), jnp.ones((2, 1), int)
    options = {"num_beams": 3, "max_new_tokens": 5, "eos_id": 1, "allowed": TREE} | RULES

    def after(searches):
        for _ in range(searches):
            jax.block_until_ready(jaxops.beam_search(step, cache, prompt, **options))
        return memory_in_use()

    # Memory settles over the first few thousand.
    before = after(5000)
    # Less than 100 bytes a search.
    assert after(10_000) - before < 10**6
