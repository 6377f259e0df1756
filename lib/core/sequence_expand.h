// The sequence_expand problem, its transpose, and what both make of bad counts.
#pragma once

#include "core/element.h"

namespace jaxops {

// Offsets are clamped to the rows, and the sequences end where they first decrease. Negative
// repeats are 0. What would pass `total_rows` is cut off.
struct Sequences {
  const int32_t* repeats;  // [items, count]
  const int32_t* offsets;  // [items, count + 1], or null if each row is a sequence
  int64_t items, total_rows;
  int32_t count, rows;

  // In a table of one item's sequences, which has one more for the padding after them.
  JAXOPS_INLINE int64_t entries() const { return int64_t{count} + 1; }
  JAXOPS_INLINE int32_t clamped(int32_t offset) const { return smaller(larger(offset, 0), rows); }

  // The rows of the result that a sequence takes, before any are cut off.
  JAXOPS_INLINE static uint64_t expanded_size(int32_t times, uint32_t length) {
    return uint64_t{length} * static_cast<uint32_t>(larger(times, 0));
  }
};

struct SequenceExpand {
  Sequences sequences;
  const void* x;  // [items, rows, row]
  void* out;      // [items, total_rows, row]
  int64_t row_bytes;
};

struct SumRepeats {
  Sequences sequences;
  const void* expanded;
  void* out;
  int64_t row_size;
  FloatType type;
};

// Where each sequence starts in the result, and where the last ends.
struct RunningTotal {
  Sequences sequences;
  int32_t* out;  // [items, count + 1]
};

}  // namespace jaxops
