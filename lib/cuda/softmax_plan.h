// How the CUDA softmax divides a row. Plain C++, like cuda/plans.h.
#pragma once

#include "cuda/plans.h"

namespace jaxops::cuda {

// A block keeps its part of a row on chip, so the row is read once. A longer row is split
// over a cluster of blocks. Past that, or without clusters, one launch leaves each part's maximum
// and sum in the workspace, and a second reads the row again to finish.
constexpr int64_t kSoftmaxMinPartElements = 128;  // of a strided row
constexpr int64_t kSoftmaxMinPartBytes = 4096;    // of a contiguous one

inline int64_t softmax_max_parts(int64_t n, int64_t inner, int element_bytes) {
  return inner > 1 ? ceil_div(n, kSoftmaxMinPartElements)
                   : ceil_div(n * element_bytes, kSoftmaxMinPartBytes);
}

// For one index of the axes before the softmax's.
inline int64_t softmax_workspace(int64_t n, int64_t inner, int element_bytes) {
  const int64_t parts = softmax_max_parts(n, inner, element_bytes);
  return parts > 1 ? inner * parts * 2 * std::max(element_bytes, 4) : 0;
}

}  // namespace jaxops::cuda
