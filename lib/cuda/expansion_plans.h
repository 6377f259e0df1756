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

// What the scan knows of a span of sequences.
struct SpanSummary {
  uint64_t rows;       // that it expands to, before `end`
  int32_t most_times;  // that any of them is repeated
  int32_t end;         // the first sequence whose offsets decrease, or past the last
};

// The gradient of a sequence with many copies is first folded: the copies are split into kFold
// equal parts, which are added, and so on. A level's rows start where the sequence's own do,
// divided by kFold for each level, so no more bookkeeping is needed.
struct SequencePlan {
  static constexpr int kMaxSpans = 792, kFoldLog2 = 6, kFold = 1 << kFoldLog2;
  static constexpr int kScanStep = 2048;

  int64_t count, total_rows;
  int64_t row_bytes;  // for the gradient, in the type of the arithmetic
  bool sums;

  int64_t span_size() const { return round_up(ceil_div(count + 1, kMaxSpans), kScanStep); }
  int64_t spans() const { return ceil_div(count + 1, span_size()); }
  int64_t table_bytes() const { return round_up((count + 2) * sizeof(uint64_t), 32); }
  int64_t summary_bytes() const { return round_up(spans() * sizeof(SpanSummary), 32); }

  // The forward direction keeps the sequence under one row in every 8 KB of the result, or 64 KB
  // where rows are wide. Blocks then need no search to find their own.
  int index_log2() const { return std::max((row_bytes < 64 ? 13 : 16) - ceil_log2(row_bytes), 0); }
  int64_t index_bytes() const {
    return sums || !row_bytes ? 0
                              : round_up(((total_rows >> index_log2()) + 2) * sizeof(uint64_t), 32);
  }

  int folds() const { return sums ? std::max(ceil_log2(total_rows) - 2, 0) / kFoldLog2 : 0; }
  int64_t fold_bytes(int level) const {
    return round_up(((total_rows >> level * kFoldLog2) + 1) * row_bytes, 32);
  }

  int64_t item_bytes() const {
    int64_t bytes = 2 * table_bytes() + summary_bytes() + index_bytes();
    for (int level = 1; level <= folds(); ++level) bytes += fold_bytes(level);
    return bytes;
  }
};

}  // namespace jaxops::cuda
