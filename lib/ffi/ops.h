// Every custom call: its target name, its number of results, and how its problem is read.
// Exported programs hold these names, so a released signature never changes under its name.
#pragma once

#include <tuple>

#include "core/beam_advance.h"
#include "core/beam_decode.h"
#include "core/beam_step.h"
#include "core/gather.h"
#include "core/top_k.h"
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
BeamAdvance parse_beam_advance(const Call& call);
BeamDecode parse_beam_decode(const Call& call);
Gather parse_gather(const Call& call);
ScatterAdd parse_scatter_add(const Call& call);

inline constexpr std::tuple kOps{
    Op<TopK>{"jaxops_top_k", 2, parse_top_k},
    Op<BeamStep>{"jaxops_beam_search_step", 3, parse_beam_step},
    Op<BeamAdvance>{"jaxops_beam_search_advance", 8, parse_beam_advance},
    Op<BeamDecode>{"jaxops_beam_search_decode", 1, parse_beam_decode},
    Op<Gather>{"jaxops_gather", 1, parse_gather},
    Op<ScatterAdd>{"jaxops_scatter_add", 1, parse_scatter_add},
};

}  // namespace jaxops::ffi
