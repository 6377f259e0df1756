// Workspace for expand and sequence_expand. Plain C++, like cuda/plans.h.
#pragma once

#include "cuda/plans.h"

namespace jaxops::cuda {

// Few sums of many terms are split into parts, which a second launch adds up.
inline int64_t sum_tiles_parts(int64_t item_sums, int64_t terms) {
  return std::max<int64_t>(
      1, std::min((int64_t{1} << 18) / item_sums, terms / std::max<int64_t>(32, 8192 / item_sums)));
}

inline int64_t sum_tiles_workspace(int64_t item_sums, int64_t terms, int element_bytes) {
  const int64_t parts = item_sums ? sum_tiles_parts(item_sums, terms) : 1;
  return parts > 1 ? round_up(parts * item_sums * std::max(element_bytes, 4), 32) : 0;
}

// The gradient of a sequence with many copies is first folded: the copies are split into kFold
// equal parts, which are added, and so on. A level's rows start where the sequence's own do,
// divided by kFold for each level, so no more bookkeeping is needed.
struct SequencePlan {
  static constexpr int kTileEntries = 128, kSpanTiles = kWarpSize, kReachBytes = 16;
  static constexpr int kFoldLog2 = 6, kFold = 1 << kFoldLog2;

  int64_t count;
  // For the gradient alone. Its rows are in the type of the arithmetic.
  int64_t summed_rows = 0, row_bytes = 0;

  // They have room for an entry after the last sequence.
  int64_t tiles() const { return count / kTileEntries + 1; }
  int64_t spans() const { return ceil_div(tiles(), kSpanTiles); }

  // A word for each bound of a sequence, and one more. The gradient has three such tables' worth.
  int64_t bound_bytes() const {
    return row_bytes ? round_up((count + 2) * sizeof(uint32_t), 16) : 0;
  }

  int folds() const { return std::max(ceil_log2(summed_rows) - 2, 0) / kFoldLog2; }
  int64_t fold_bytes(int level) const {
    return round_up((summed_rows >> level * kFoldLog2) * row_bytes, 32);
  }

  int64_t item_bytes() const {
    int64_t bytes = (tiles() + spans()) * kReachBytes + 3 * bound_bytes();
    for (int level = 1; level <= folds(); ++level) bytes += fold_bytes(level);
    return bytes;
  }
};

}  // namespace jaxops::cuda
