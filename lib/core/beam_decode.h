// The beam_search_decode problem, and the walk along parent pointers.
#pragma once

#include "core/element.h"

namespace jaxops {

struct BeamDecode {
  Integers ids;            // [outer, time, batch, beams]
  const int32_t* parents;  // same shape
  const int32_t* lengths;  // [outer, batch], or null
  Integers out;            // same shape and type as ids
  int64_t outer, time, batch, beams;
  bool has_end;
  int64_t end_id;

  // One whole step has no parents to follow.
  bool is_copy() const { return time == 1 && !lengths; }
  int64_t bytes() const { return outer * time * batch * beams * (ids.wide ? 8 : 4); }
};

// The search tree of one batch item. A beam of -1 is a path that has met a bad parent.
struct BeamTree {
  const BeamDecode& problem;
  int64_t first, stride, length;

  JAXOPS_INLINE BeamTree(const BeamDecode& p, int64_t outer, int64_t item)
      : problem(p),
        first((outer * p.time * p.batch + item) * p.beams),
        stride(p.batch * p.beams),
        length(p.lengths ? smaller<int64_t>(larger(p.lengths[outer * p.batch + item], 0), p.time)
                         : p.time) {}

  JAXOPS_INLINE int64_t at(int64_t step, int32_t beam) const {
    return first + step * stride + beam;
  }

  JAXOPS_INLINE int32_t parent(int64_t step, int32_t beam) const {
    if (beam < 0) return -1;
    const int32_t parent = problem.parents[at(step, beam)];
    return parent >= 0 && parent < problem.beams ? parent : -1;
  }

  // Writes one step of output `path`, which is on `beam` there, and moves `beam` to its parent.
  // Returns whether the step holds the end token.
  JAXOPS_INLINE bool write_step(int64_t step, int32_t path, int32_t& beam) const {
    const int64_t id = beam < 0 ? -1 : problem.ids[at(step, beam)];
    const bool ends = beam >= 0 && problem.has_end && id == problem.end_id;
    beam = parent(step, beam);
    problem.out.set(at(step, path), id);
    return ends;
  }
};

}  // namespace jaxops
