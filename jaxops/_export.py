"""What `jax.export` needs to serialise programs that use jaxops."""

import json

import jax

from jaxops import _native
from jaxops._beam_loop import BeamSearchResult, BeamSearchResultWithLogProbs
from jaxops._beam_step import BeamStep
from jaxops._kv_cache import KVCache
from jaxops._prefix_tree import PrefixTree


def export_allowlist() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` argument of `jax.export.export` that admits jaxops' custom calls."""
    return list(map(jax.export.DisabledSafetyCheck.custom_call, _native.cpu.handlers()))


def _register_types() -> None:
    for result in (BeamSearchResult, BeamSearchResultWithLogProbs, BeamStep):
        jax.export.register_namedtuple_serialization(
            result, serialized_name=f"jaxops.{result.__name__}"
        )
    for node in (KVCache, PrefixTree):
        jax.export.register_pytree_node_serialization(
            node,
            serialized_name=f"jaxops.{node.__name__}",
            serialize_auxdata=lambda static: json.dumps(static).encode(),
            deserialize_auxdata=lambda data: tuple(json.loads(bytes(data))),
        )


_register_types()
