// Asks for memory before it is needed.
#pragma once

#include "core/portable.h"

namespace jaxops::cpu {

// The values may lie past the end of their array.
template <class T>
JAXOPS_INLINE void prefetch(const T* values, size_t count) {
  for (size_t i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(values + i);
}

}  // namespace jaxops::cpu
