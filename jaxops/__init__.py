"""Fast beam search and sequence ops for JAX."""

import pkgutil

# Inside a checkout this folder hides the installed package, which holds the compiled modules.
__path__ = pkgutil.extend_path(__path__, __name__)

from jaxops._beam_decode import beam_search_decode
from jaxops._beam_search import BeamSearchResult, beam_search
from jaxops._beam_step import BeamStep, beam_search_step
from jaxops._gather import gather
from jaxops._top_k import top_k

__all__ = [
    "BeamSearchResult",
    "BeamStep",
    "beam_search",
    "beam_search_decode",
    "beam_search_step",
    "gather",
    "top_k",
]
