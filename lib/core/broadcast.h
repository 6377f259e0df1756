// An operand that is read as if it had the shape of a larger one.
#pragma once

#include "core/divisor.h"

namespace jaxops {

// The larger array is seen as rows along one axis, numbered over all its other axes.
struct Broadcast {
  static constexpr int kMaxAxes = 5;

  const void* data = nullptr;  // null for an operand that was not given
  int64_t step = 0;            // from one element of a row to the next
  // The other axes, innermost first, and merged where they can be.
  int axes = 0;
  AnyDivisor sizes[kMaxAxes];
  int64_t strides[kMaxAxes] = {};

  // Returns false if there are too many.
  bool add_outer_axis(int64_t size, int64_t stride) {
    if (size == 1) return true;
    if (axes && stride == strides[axes - 1] * sizes[axes - 1].value) {
      sizes[axes - 1] = AnyDivisor(sizes[axes - 1].value * size);
      return true;
    }
    if (axes == kMaxAxes) return false;
    sizes[axes] = AnyDivisor(size);
    strides[axes++] = stride;
    return true;
  }

  JAXOPS_INLINE bool is_same_for_all_rows() const { return axes <= 1 && strides[0] == 0; }

  // It may miss some cases in which they share one.
  JAXOPS_INLINE bool is_same_for_rows(int64_t first, int count) const {
    return strides[0] == 0 &&
           (axes <= 1 || sizes[0].divide(first).remainder + count <= sizes[0].value);
  }

  template <class T, class Index>
  JAXOPS_INLINE const T* row(Index index) const {
    const T* first = static_cast<const T*>(data);
    int axis = 0;
    JAXOPS_NO_UNROLL
    for (; axis < axes - 1; ++axis) {
      const Quotient<Index> split = sizes[axis].divide(index);
      first += split.remainder * strides[axis];
      index = split.quotient;
    }
    return first + index * strides[axis];
  }
};

}  // namespace jaxops
