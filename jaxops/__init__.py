"""Fast beam search and sequence ops for JAX."""

import pkgutil

# Inside a checkout this folder hides the installed package, which holds the compiled modules.
__path__ = pkgutil.extend_path(__path__, __name__)

from jaxops._beam_decode import beam_search_decode
from jaxops._beam_loop import BeamSearchResult, BeamSearchResultWithLogProbs
from jaxops._beam_search import beam_search
from jaxops._beam_step import BeamStep, beam_search_step
from jaxops._decode_attention import decode_attention
from jaxops._expand import expand
from jaxops._export import export_allowlist
from jaxops._gather import gather
from jaxops._gelu import gelu
from jaxops._kv_cache import KVCache, kv_cache
from jaxops._prefix_tree import PrefixTree, prefix_tree
from jaxops._sequence_expand import expanded_offsets, sequence_expand
from jaxops._softmax import log_softmax, softmax, softmin
from jaxops._top_k import top_k

__all__ = [
    "BeamSearchResult",
    "BeamSearchResultWithLogProbs",
    "BeamStep",
    "KVCache",
    "PrefixTree",
    "beam_search",
    "beam_search_decode",
    "beam_search_step",
    "decode_attention",
    "expand",
    "expanded_offsets",
    "export_allowlist",
    "gather",
    "gelu",
    "kv_cache",
    "log_softmax",
    "prefix_tree",
    "sequence_expand",
    "softmax",
    "softmin",
    "top_k",
]
