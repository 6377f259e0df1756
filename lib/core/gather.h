// The gather problem and its transpose.
#pragma once

#include "core/element.h"

namespace jaxops {

// Picks rows of a table [items, outer, n, row] to make [items, outer, m, row].
struct RowPicks {
  Integers indices;  // [items, m]
  int64_t items, outer, n, m;

  // The row that indices[i] names, or -1 if it is out of range.
  JAXOPS_INLINE int64_t row(int64_t i) const { return row_named(indices[i]); }

  // `n` must fit the index's type.
  template <class Signed>
  JAXOPS_INLINE Signed row_named(Signed index) const {
    using Unsigned = std::make_unsigned_t<Signed>;
    const Signed wrapped = index < 0 ? index + static_cast<Signed>(n) : index;
    return static_cast<Unsigned>(wrapped) < static_cast<Unsigned>(n) ? wrapped : -1;
  }
};

struct alignas(16) Bytes16 {
  uint32_t word[4];
};

struct Gather {
  RowPicks picks;
  const void* table;
  void* out;
  int64_t row_bytes;
  Bytes16 fill;  // the value for an index out of range, repeated
};

// Adds each row of `updates` to the row of a zero table that it was picked from.
struct ScatterAdd {
  RowPicks picks;
  const void* updates;
  void* table;
  int64_t row_size;
  FloatType type;
};

}  // namespace jaxops
