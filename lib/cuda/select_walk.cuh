// The second half of selection: a block walks down one item's pyramids and sorts the survivors.
//
// Keys hold positions, so no two are equal, and ties need no path of their own. A cut-off is a key
// that at least k entries reach. The k-th highest of 2k or more bucket maxima is one, and it
// usually leaves about 1.4 k survivors.
#pragma once

#include "cuda/bin_sort.cuh"
#include "cuda/select_cutoff.cuh"
#include "cuda/select_rows.cuh"

namespace jaxops::cuda {

// Loads that a thread has in flight.
JAXOPS_INLINE constexpr int walk_batch(int key_bytes) { return key_bytes == 8 ? 8 : 4; }

struct WalkLevel {
  const char* rows;  // of item 0
  int64_t row_bytes;
  uint32_t count;  // entries in a row
};

struct WalkShape {
  char* arenas;  // unused where the arena is in shared memory
  int64_t arena_bytes;
  Divisor<uint32_t> top_count;
  uint32_t rows, k, buckets, capacity;
  int top, group_log2;
  Normalizers sums;
  WalkLevel levels[SelectPlan::kMaxLevels + 1];
};

struct WalkCounters {
  uint32_t found[2];
  uint32_t reaching_pivot[kWarpSize];
  BinSortCounters bins;
};

template <class Ranking>
class Walk {
  using Element = typename Ranking::Element;
  using Value = typename Ranking::Value;
  using Key = typename Ranking::Key;
  using RowState = typename Ranking::RowState;
  static constexpr int kBatch = walk_batch(sizeof(Key));

 public:
  __device__ Walk(const Ranking& ranking, const WalkShape& shape, char* arena,
                  WalkCounters& counters)
      : ranking_(ranking),
        shape_(shape),
        counters_(counters),
        first_row_(int64_t{blockIdx.x} * rows()),
        keys_(reinterpret_cast<Key*>(arena)),
        states_(reinterpret_cast<RowState*>(keys_ + 2 * shape.capacity)),
        groups_(reinterpret_cast<GroupRef*>(states_ + (Ranking::kScoresRows ? rows() : 0))),
        level_(shape.top),
        entries_(rows() * shape.top_count.value) {}

  __device__ __forceinline__ void run() {
    if constexpr (Ranking::kScoresRows) {
      // These loads are in flight while the rows are scored.
      if (is_one_batch()) fetch(0, threadIdx.x, blockDim.x, 0);
      score_rows(ranking_, shape_.sums, first_row_, shape_.rows, states_);
      __syncthreads();
    }
    const uint32_t k = shape_.k, capacity = shape_.capacity;
    // The leading rank alone is cheap to compare, and is enough unless many entries tie on it.
    Key cutoff{};
    if (shape_.buckets)
      cutoff = Key::lowest_with(find_cutoff([](const Key& key) { return key.rank(); }));
    // One loop, so that the kernel holds one copy of each part.
    for (bool used_buckets = false;;) {
      const uint32_t found = collect(cutoff);
      const bool fits =
          found <= (level_ > 0 && !used_buckets ? smaller(capacity, 4 * k) : capacity);
      if (fits && level_ > 0) {
        descend(found);
        cutoff = cutoff.at_end_of_group(shape_.group_log2);
        used_buckets = false;
      } else if (!fits && !used_buckets) {
        const Key exact = find_cutoff([](const Key& key) { return key; });
        cutoff = exact > cutoff ? exact : cutoff;
        used_buckets = true;
      } else if (fits && write_without_merging(found)) {
        return;
      } else {
        const Key* sorted = block_sort(keys_, capacity, smaller(found, capacity));
        if (fits) {
          for (uint32_t i = threadIdx.x; i < k; i += blockDim.x) write(i, sorted[i]);
          return;
        }
        // The buckets were unlucky. What did fit gives a cut-off that is strictly higher.
        cutoff = sorted[k - 1];
      }
    }
  }

 private:
  __device__ __forceinline__ uint32_t rows() const {
    return Ranking::kScoresRows ? shape_.rows : 1;
  }

  __device__ __forceinline__ void write(uint32_t place, const Key& key) const {
    if (place < shape_.k) ranking_.write(int64_t{blockIdx.x} * shape_.k + place, key);
  }

  // Writes the result, if the survivors are few or well spread.
  __device__ __forceinline__ bool write_without_merging(uint32_t found) {
    if (found <= kWarpSize) {
      if (threadIdx.x < found)
        write(count_above(keys_, found, keys_[threadIdx.x]), keys_[threadIdx.x]);
      return true;
    }
    if constexpr (sizeof(Value) == 4) {
      return found > 160 &&
             bin_sort(keys_, shape_.capacity, found, reinterpret_cast<uint32_t*>(groups_),
                      counters_.bins, [&](uint32_t place, const Key& key) { write(place, key); });
    }
    return false;
  }

  // Makes the surviving groups' members the entries to visit.
  __device__ __forceinline__ void descend(uint32_t survivors) {
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < survivors; i += blockDim.x) {
      groups_[i] = {Ranking::row_of(keys_[i]), keys_[i].position() << shape_.group_log2};
    }
    --level_;
    entries_ = survivors << shape_.group_log2;
    holds_level_ = false;
  }

  __device__ __forceinline__ bool is_one_batch() const {
    return entries_ <= kBatch * blockDim.x && shape_.buckets <= blockDim.x;
  }

  // Loads one entry in each `stride` from `base` on. Its place in the stride starts at `slot` and
  // moves on by `drift`.
  __device__ __forceinline__ void fetch(uint32_t base, uint32_t slot, uint32_t stride,
                                        uint32_t drift) {
    const WalkLevel level = shape_.levels[level_];
    const uint32_t last = entries_ - 1, group_log2 = shape_.group_log2;
    uint32_t entry[kBatch];
    slot += __umulhi(base, drift);
#pragma unroll
    for (int b = 0; b < kBatch; ++b)
      entry[b] = base + b * stride + (drift ? (slot + b * drift) & (stride - 1) : slot);
    if (level_ < shape_.top) {
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        at_[b] = groups_[smaller(entry[b], last) >> group_log2];
        at_[b].position += entry[b] & ((1u << group_log2) - 1);
      }
    } else {
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const Quotient<uint32_t> split = shape_.top_count.divide(smaller(entry[b], last));
        at_[b] = Ranking::kScoresRows ? GroupRef{split.quotient, split.remainder}
                                      : GroupRef{0, entry[b]};
      }
    }
    // An entry past the end gets a position past the end.
#pragma unroll
    for (int b = 0; b < kBatch; ++b)
      at_[b].position = entry[b] > last ? level.count : at_[b].position;

    const char* item = level.rows + first_row_ * level.row_bytes;
    const auto load = [&]<class T>(int b, T) {
      const T* values = reinterpret_cast<const T*>(item + row(b) * level.row_bytes);
      return values[smaller(at_[b].position, level.count - 1)];
    };
    if (level_ == 0) {
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        values_[b] = ranking_.value_at(
            first_row_ + row(b), smaller(at_[b].position, level.count - 1), load(b, Element{}));
      }
    } else {
#pragma unroll
      for (int b = 0; b < kBatch; ++b) values_[b] = load(b, Value{});
    }
    holds_level_ = is_one_batch();
  }

  __device__ __forceinline__ uint32_t row(int b) const {
    return Ranking::kScoresRows ? at_[b].row : 0;
  }

  // Gives `visit` the key of each of this slot's entries, and whether that entry exists.
  template <class Visit>
  __device__ __forceinline__ void for_each_key(uint32_t slot, uint32_t stride, uint32_t drift,
                                               Visit visit) {
    const uint32_t count = shape_.levels[level_].count;
#pragma unroll 1
    for (uint32_t base = 0; base < entries_; base += kBatch * stride) {
      if (!holds_level_) fetch(base, slot, stride, drift);
      if (ranking_.hides_values()) {
#pragma unroll
        for (int b = 0; b < kBatch; ++b) {
          values_[b] = Ranking::visible(states_[row(b)], values_[b], at_[b].position,
                                        level_ * shape_.group_log2);
        }
      }
      Key keys[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b)
        keys[b] = Ranking::key(states_[row(b)], row(b), values_[b], at_[b].position);
#pragma unroll
      for (int b = 0; b < kBatch; ++b) visit(keys[b], at_[b].position < count);
    }
  }

  // A value of `part(key)` that at least k entries reach. Neighbouring entries go to different
  // buckets, so sorted and constant rows give a tight one, and the drift breaks up periodic rows.
  template <class Part>
  __device__ __forceinline__ auto find_cutoff(Part part) {
    using T = decltype(part(Key{}));
    T* maxima = reinterpret_cast<T*>(keys_);
    const uint32_t slots = larger(shape_.buckets, blockDim.x);
#pragma unroll 1
    for (uint32_t slot = threadIdx.x; slot < slots; slot += blockDim.x) {
      T best{};
      for_each_key(slot, slots, 0x9e3779b1u, [&](const Key& key, bool exists) {
        best = exists & (part(key) > best) ? part(key) : best;
      });
      maxima[slot] = best;
    }
    return bucket_cutoff(maxima, slots, shape_.buckets, shape_.k, counters_.reaching_pivot);
  }

  // Puts the entries that reach the cut-off in the buffer, while they fit, and counts them all.
  __device__ __forceinline__ uint32_t collect(const Key& cutoff) {
    // Slower threads may still be reading the last count, so two counters take turns.
    uint32_t* found = &counters_.found[turn_ ^= 1];
    if (threadIdx.x == 0) *found = 0;
    __syncthreads();
    for_each_key(threadIdx.x, blockDim.x, 0, [&](const Key& key, bool exists) {
      if (sizeof(Key) > 8 && key.rank() < cutoff.rank()) return;
      if (!exists | (cutoff > key)) return;
      // Few lanes get here, so the warp-wide sum that atomicAdd compiles to would not pay.
      const uint32_t slot = atomicInc(found, INT32_MAX);
      if (slot < shape_.capacity) keys_[slot] = key;
    });
    __syncthreads();
    return *found;
  }

  const Ranking& ranking_;
  const WalkShape& shape_;
  WalkCounters& counters_;
  const int64_t first_row_;
  // The arena: two buffers of keys, the rows' states and the surviving groups.
  Key* const keys_;
  RowState* const states_;
  GroupRef* const groups_;

  int level_, turn_ = 0;
  uint32_t entries_;
  // This thread's last batch, which is not loaded again if it is all that the level has.
  GroupRef at_[kBatch];
  Value values_[kBatch];
  bool holds_level_ = false;
};

template <class Ranking, bool kSharedArena>
__global__ void __launch_bounds__(kMaxThreads)
    walk_pyramids(const __grid_constant__ Ranking ranking,
                  const __grid_constant__ WalkShape shape) {
  __shared__ WalkCounters counters;
  char* arena =
      kSharedArena ? dynamic_shared_memory() : shape.arenas + blockIdx.x * shape.arena_bytes;
  Walk<Ranking>(ranking, shape, arena, counters).run();
}

}  // namespace jaxops::cuda
