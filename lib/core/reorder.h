// Gives each beam its parent's row, in place.
#pragma once

#include "core/portable.h"

namespace jaxops {

// Beams of one item mostly hold the same bytes, such as their prompt, so only what differs is
// written.
struct Reorder {
  const char* old_rows;    // usually the same memory as `rows`
  char* rows;              // [calls, outer, items, beams, row_bytes]
  const int32_t* parents;  // [calls, items, beams]
  int64_t calls, outer, items, row_bytes;
  int32_t beams;

  JAXOPS_INLINE int64_t families() const { return calls * outer * items; }
  int64_t bytes() const { return families() * beams * row_bytes; }

  JAXOPS_INLINE const int32_t* parents_of(int64_t family) const {
    return parents + (family / (outer * items) * items + family % items) * beams;
  }

  JAXOPS_INLINE uint32_t in_range(uint32_t parent) const {
    return smaller<uint32_t>(parent, beams - 1);
  }
};

}  // namespace jaxops
