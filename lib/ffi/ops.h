// Every custom call: its target name, its number of results, and how its problem is read.
// Exported programs hold these names, so a released signature never changes under its name.
#pragma once

#include <tuple>

#include "core/problems.h"
#include "ffi/call.h"

namespace jaxops::ffi {

template <class Problem>
struct Op {
  const char* target;
  size_t result_count;
  Problem (*parse)(const Call&);
};

TopK parse_top_k(const Call& call);
BeamStep parse_beam_step(const Call& call);
ConstrainedStep parse_constrained_step(const Call& call);
BeamAdvance parse_beam_advance(const Call& call);
BeamDecode parse_beam_decode(const Call& call);
Attention parse_attention(const Call& call);
Attention parse_append_attention(const Call& call);
Reorder parse_reorder(const Call& call);
Gather parse_gather(const Call& call);
ScatterAdd parse_scatter_add(const Call& call);
Softmax parse_softmax(const Call& call);
Softmax parse_softmax_tangent(const Call& call);
Gelu parse_gelu(const Call& call);
Gelu parse_gelu_tangent(const Call& call);
Expand parse_expand(const Call& call);
SumTiles parse_sum_tiles(const Call& call);
SequenceExpand parse_sequence_expand(const Call& call);
SumRepeats parse_sum_repeats(const Call& call);
RunningTotal parse_running_total(const Call& call);

inline constexpr std::tuple kOps{
    Op<TopK>{"jaxops_top_k", 2, parse_top_k},
    Op<BeamStep>{"jaxops_beam_search_step", 3, parse_beam_step},
    Op<ConstrainedStep>{"jaxops_constrained_step", 3, parse_constrained_step},
    Op<BeamAdvance>{"jaxops_beam_search_advance", 8, parse_beam_advance},
    Op<BeamDecode>{"jaxops_beam_search_decode", 1, parse_beam_decode},
    Op<Attention>{"jaxops_cache_attention", 1, parse_attention},
    Op<Attention>{"jaxops_cache_append_attention", 3, parse_append_attention},
    Op<Reorder>{"jaxops_reorder", 1, parse_reorder},
    Op<Gather>{"jaxops_gather", 1, parse_gather},
    Op<ScatterAdd>{"jaxops_scatter_add", 1, parse_scatter_add},
    Op<Softmax>{"jaxops_softmax", 1, parse_softmax},
    Op<Softmax>{"jaxops_softmax_tangent", 1, parse_softmax_tangent},
    Op<Gelu>{"jaxops_gelu", 1, parse_gelu},
    Op<Gelu>{"jaxops_gelu_tangent", 1, parse_gelu_tangent},
    Op<Expand>{"jaxops_expand", 1, parse_expand},
    Op<SumTiles>{"jaxops_sum_tiles", 1, parse_sum_tiles},
    Op<SequenceExpand>{"jaxops_sequence_expand", 1, parse_sequence_expand},
    Op<SumRepeats>{"jaxops_sum_repeats", 1, parse_sum_repeats},
    Op<RunningTotal>{"jaxops_running_total", 1, parse_running_total},
};

}  // namespace jaxops::ffi
