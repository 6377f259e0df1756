// How each CUDA op divides its work, and the workspace that follows from it.
//
// Plain C++, because every build asks for workspace sizes when it lowers for a GPU. A plan depends
// on one item's shape alone: the batch can still shrink when the program is partitioned.
#pragma once

#include <algorithm>
#include <limits>

#include "core/beam_advance.h"
#include "core/constrained_step.h"
#include "core/top_k.h"

namespace jaxops::cuda {

constexpr int kWarpSize = 32;
constexpr int kVectorBytes = 16;
// A warp reduces this much of a row at a time.
constexpr int kTileBytes = 4 * kWarpSize * kVectorBytes;
// Shared memory that a block can have on every supported GPU.
constexpr int64_t kPortableSharedBytes = 87 * 1024;

// A surviving group: which row it is in, and where it starts.
struct alignas(8) GroupRef {
  uint32_t row, position;
};

// Selection reads each row once to build a pyramid: level 0 is the row, and each entry of a
// higher level is the highest value in a group of entries below. The best k elements lie in the
// best k groups, so one block then walks down from the top and reads little else.
struct SelectPlan {
  static constexpr int kMaxLevels = 4;

  int64_t rows, n, k;
  int value_bytes, key_bytes, state_bytes;
  int levels = 0;        // above the row itself
  int group_log2 = 0;    // entries in a group
  int64_t partials = 0;  // sums of exponentials in a row, one for each tile
  int64_t buckets = 0;   // maxima among which a cut-off is found; 0 to sort everything
  int64_t capacity = 0;  // keys that the block can sort

  int64_t count(int level) const { return ((n - 1) >> (level * group_log2)) + 1; }

  // Among many beams the best candidates crowd into a few, and share groups. A cut-off from the
  // level above then lets many more through.
  bool has_loose_cutoffs() const { return rows > 32; }

  // Roughly what an item costs, in entries visited. Each level costs a launch, which for the first
  // is cheaper than the visits that it replaces.
  int64_t cost() const {
    if (levels == 0) return 3 * rows * n / 2;
    const int64_t visited_below = (3 * k / 2 << group_log2) * (has_loose_cutoffs() ? 3 : 1);
    return 3 * rows * count(levels) / 2 + levels * visited_below + rows * count(1) / 8 + 1536 +
           (levels - 1) * 14336;
  }

  // In a row's workspace. The partials follow the top level.
  int64_t level_offset(int level) const {
    int64_t offset = 0;
    for (int below = 1; below < level; ++below)
      offset += round_up(count(below) * value_bytes, kVectorBytes);
    return offset;
  }

  int64_t row_bytes() const {
    return level_offset(levels + 1) + round_up(partials * 2 * value_bytes, kVectorBytes);
  }

  // The block's working memory, which is in the workspace if shared memory might be too small.
  int64_t arena_bytes() const {
    return capacity * (2 * key_bytes + sizeof(GroupRef)) + rows * state_bytes;
  }

  bool arena_is_portable() const { return arena_bytes() <= kPortableSharedBytes; }
  int64_t item_bytes() const {
    return rows * row_bytes() + (arena_is_portable() ? 0 : arena_bytes());
  }

  // Whether the block can count the entries that it visits in 31 bits.
  bool countable() const {
    return std::max(rows * count(levels), capacity * std::max(key_bytes, 1 << group_log2)) <=
           INT32_MAX;
  }
};

template <class Ranking>
SelectPlan plan_selection(int64_t rows, int64_t n, int64_t k) {
  constexpr int kElementBytes = sizeof(typename Ranking::Element);
  constexpr int kValueBytes = sizeof(typename Ranking::Value);
  constexpr int kStateBytes = Ranking::kScoresRows ? sizeof(typename Ranking::RowState) : 0;

  SelectPlan best{rows, n, k, kValueBytes, sizeof(typename Ranking::Key), kStateBytes};
  best.buckets = std::max<int64_t>(ceil_pow2(2 * k), kWarpSize);
  best.capacity = std::max<int64_t>(best.buckets, 2 * kWarpSize);
  if (rows * n <= best.buckets + k) {
    best.buckets = 0;
    best.capacity = ceil_pow2(rows * n);
    return best;
  }

  // A group is between one vector and one vector for each lane of a warp.
  int64_t best_cost = best.cost();
  for (SelectPlan plan = best; ++plan.levels <= SelectPlan::kMaxLevels;) {
    const int widest = plan.levels == 1 ? kElementBytes : kValueBytes;
    for (plan.group_log2 = std::max(2, ceil_log2(kVectorBytes / kElementBytes));
         (widest << plan.group_log2) <= kWarpSize * kVectorBytes; ++plan.group_log2) {
      const int64_t top = rows * plan.count(plan.levels);
      const int64_t cost = plan.cost();
      if (cost < best_cost && top >= 2 * k && plan.levels * plan.group_log2 < 32) {
        best = plan;
        best_cost = cost;
      }
    }
  }
  SelectPlan roomy = best;
  roomy.capacity *= 2;
  if (best.has_loose_cutoffs() && roomy.arena_is_portable()) best = roomy;
  if (Ranking::kScoresRows && best.levels) best.partials = ceil_div(n * kElementBytes, kTileBytes);
  return best;
}

// For a k too large for one block: a radix select where that saves work, then a radix sort.
struct RadixPlan {
  static constexpr int kDigits = 256;
  static constexpr int kSmallestTile = 4096;
  // Up to this many elements in all, the select's launches cost more than it saves.
  static constexpr int64_t kFewElements = 1 << 20;

  // What a tile knows after some digits of the k-th value have been found.
  struct Progress {
    uint64_t prefix;        // those digits
    uint32_t wanted;        // elements still to take among those with this prefix
    uint32_t taken_before;  // elements of earlier tiles with a better prefix
  };

  int64_t n, k;
  int element_bytes;

  bool selects(int64_t rows) const {
    return k <= n / 2 && rows * n > kFewElements && element_bytes > 1;
  }

  // The workspace holds two of each of these for each row.
  int64_t value_bytes() const {
    return round_up((selects(1) ? k : n) * element_bytes, kVectorBytes);
  }
  int64_t index_bytes() const {
    return round_up((selects(1) ? k : n) * sizeof(int32_t), kVectorBytes);
  }
  int64_t count_bytes() const {
    return (ceil_div(n, kSmallestTile) + 1) * kDigits * sizeof(uint32_t);
  }
  int64_t progress_bytes() const { return ceil_div(n, kSmallestTile) * sizeof(Progress); }

  int64_t row_bytes() const {
    return 2 * (value_bytes() + index_bytes() + count_bytes() + progress_bytes());
  }
};

enum class TopKMethod { kCounting, kWarps, kPyramid, kRadix };

constexpr int kMaxWarpRow = 1024;

template <class Bits>
TopKMethod top_k_method(int64_t n, int64_t k) {
  if (n <= 32) return TopKMethod::kCounting;
  if (n <= kMaxWarpRow && k <= 24) return TopKMethod::kWarps;
  if (n <= 96) return TopKMethod::kCounting;
  if (n > 2048 && 2 * k > n) return TopKMethod::kRadix;
  const bool fits = plan_selection<ValueRanking<Bits>>(1, n, k).arena_is_portable();
  return fits ? TopKMethod::kPyramid : TopKMethod::kRadix;
}

inline int64_t top_k_workspace(int64_t n, int64_t k, int element_bytes) {
  if (k == 0) return 0;
  return visit_width(element_bytes, [&]<class Bits>(Bits) -> int64_t {
    const TopKMethod method = top_k_method<Bits>(n, k);
    if (method == TopKMethod::kRadix) return RadixPlan{n, k, element_bytes}.row_bytes();
    return method == TopKMethod::kPyramid ? plan_selection<ValueRanking<Bits>>(1, n, k).item_bytes()
                                          : 0;
  });
}

inline int64_t beam_step_workspace(int64_t beams, int64_t vocab, int64_t k, int element_bytes) {
  if (k == 0) return 0;
  if (element_bytes == 2) return plan_selection<BeamRanking<Float16>>(beams, vocab, k).item_bytes();
  if (element_bytes == 4) return plan_selection<BeamRanking<float>>(beams, vocab, k).item_bytes();
  return plan_selection<BeamRanking<double>>(beams, vocab, k).item_bytes();
}

inline int64_t constrained_step_workspace(int64_t beams, int64_t vocab, int64_t k,
                                          int element_bytes) {
  return beams * mark_words(vocab) * sizeof(uint32_t) +
         beam_step_workspace(beams, vocab, k, element_bytes);
}

// A block stages a piece of every beam.
constexpr int kMaxReorderedBeams = 2048;

// The scratch is in shared memory for as many beams as fit.
inline int64_t beam_advance_workspace(int64_t beams) {
  const int64_t bytes = advance_scratch_entries(beams) * sizeof(PoolEntry);
  return bytes <= 32 * 1024 ? 0 : round_up(bytes, kVectorBytes);
}

// Atomic adds of floats would give different bits on each run, so the picks are sorted by row and
// each row is summed in order. Long runs of one row are first summed in chunks. Narrow rows skip
// the sort, and are summed in fixed point.
struct ScatterPlan {
  // The most picks, and elements of the result, for fixed point. More sums would leave the cache.
  static constexpr int64_t kMaxFixedPoint = 3 << 20;
  static constexpr int kCellBytes = 12;

  bool sorts;     // or else each row scans all the picks
  int key_bytes;  // of a row number, with n itself for a pick out of range
  int64_t chunk, chunks;
  // For one item.
  int64_t keys_bytes = 0, order_bytes = 0, starts_bytes = 0, partials_bytes = 0, sort_bytes = 0;
  int64_t cells_bytes = 0;  // if fixed point suits

  ScatterPlan(int64_t outer, int64_t n, int64_t m, int64_t row_size, int element_bytes)
      : sorts(m > kWarpSize),
        key_bytes(n <= UINT8_MAX    ? 1
                  : n <= UINT16_MAX ? 2
                  : n <= UINT32_MAX ? 4
                                    : 8),
        chunk(int64_t{1} << std::max(6, ceil_log2(m) / 2 - 1)),
        chunks(m > 2 * chunk ? m / chunk : 0) {
    if (!sorts) return;
    keys_bytes = round_up(m * key_bytes, kVectorBytes);
    order_bytes = round_up(m * sizeof(int32_t), kVectorBytes);
    starts_bytes = round_up((n + 1) * sizeof(int32_t), kVectorBytes);
    partials_bytes = round_up(outer * chunks * row_size * std::max(element_bytes, 4), 32);
    sort_bytes = top_k_workspace(m, m, key_bytes);
    // Atomics queue where rows are picked very often, and clearing cells costs where they are not.
    const int64_t cells = outer * n * row_size;
    if (element_bytes < 8 && outer * row_size <= 8 && m > 512 &&
        m <= std::max<int64_t>(128 * n, 1 << 16) && n <= 64 * m &&
        std::max(cells, m) <= kMaxFixedPoint)
      cells_bytes = kCellBytes * round_up(cells, 4);
  }

  // The least that a call needs.
  int64_t sorting_bytes() const {
    return 2 * keys_bytes + order_bytes + starts_bytes + partials_bytes + sort_bytes;
  }

  int64_t item_bytes() const { return std::max(sorting_bytes(), cells_bytes); }
};

}  // namespace jaxops::cuda
