// The row map of sequence_expand: a warp lists the sources of a window of its tile's rows in shared
// memory, and then copies them.
#pragma once

#include "cuda/copy_rows.cuh"
#include "cuda/sequence_tiles.cuh"

namespace jaxops::cuda {

template <class Index>
constexpr int kWindowRows = (sizeof(Index) == 4 ? 23 : 7) * kWarpSize;

// Rows count through all items. Those that are multiples of 4 are aligned in the storage.
template <class Index>
struct Window {
  struct alignas(kVectorBytes) Storage {
    Index sources[kWindowRows<Index> + 4];
  };

  Index* sources;
  Index first_row;

  __device__ Window(Storage& storage, Index first_row)
      : sources(storage.sources + first_row % 4), first_row(first_row) {}

  struct Cursor {
    Index source;
    const Index* at;
  };

  __device__ Cursor find(Index row) const {
    const Index* at = sources + static_cast<uint32_t>(row - first_row);
    return {*at, at};
  }

  template <int N>
  __device__ Vector<Index, N> sources_from(Index row) const {
    Vector<Index, N> found;
#pragma unroll
    for (int i = 0; i < N; i += 4)
      *reinterpret_cast<uint4*>(found.element + i) =
          *reinterpret_cast<const uint4*>(find(row).at + i);
    return found;
  }

  __device__ void advance(Cursor& cursor) const { cursor.source = *++cursor.at; }
};

// Single rows with few repeats write themselves into a window that holds their whole tile.
template <class Index>
__device__ __forceinline__ void scatter_sources(const LaneSequences<Index>& own, Index first_source,
                                                Index tile_start, int32_t most_times,
                                                Index* sources) {
  constexpr int kBatch = 4;
#pragma unroll 1
  for (int32_t first = 0; first < most_times; first += kBatch) {
#pragma unroll
    for (int e = 0; e < kLaneEntries; ++e) {
      const int32_t left = static_cast<int32_t>(own.starts[e + 1] - own.starts[e]) - first;
      Index* next = sources + static_cast<int32_t>(own.starts[e] - tile_start) + first;
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (b < left) next[b] = first_source + own.sources[e];
      }
    }
  }
}

// The last of a tile's sorted bounds, in shared memory, that is at most `row`. Or else the first.
template <class T>
__device__ __forceinline__ uint32_t find_in_tile(const T* bounds, T row) {
  const uint32_t first = __cvta_generic_to_shared(bounds);
  uint32_t at = first;
#pragma unroll
  for (uint32_t step = kTileEntries / 2 * sizeof(T); step >= sizeof(T); step /= 2) {
    if (*static_cast<const T*>(__cvta_shared_to_generic(at + step)) <= row) at += step;
    // Or the compiler adds up all the steps again for each probe.
    asm("" : "+r"(at));
  }
  return (at - first) / sizeof(T);
}

// For any other tile: its sequences that have rows in the result, and then the padding.
template <class Index>
class SequenceList {
 public:
  // The whole warp calls it.
  __device__ __forceinline__ void fill(const LaneSequences<Index>& own, Index first_source) {
    uint32_t count = 0, listed = 0;
#pragma unroll
    for (int e = 0; e < kLaneEntries; ++e) count += own.starts[e + 1] > own.starts[e];
#pragma unroll
    for (uint32_t bit = 1; bit <= kLaneEntries; bit *= 2)
      listed += bit * count_lower_lanes(__ballot_sync(kAllLanes, count & bit));
#pragma unroll
    for (int e = 0; e < kLaneEntries; ++e) {
      // Empty sequences go to the back.
      const bool empty = own.starts[e + 1] == own.starts[e];
      const uint32_t slot =
          empty ? kTileEntries - (lane_id() * kLaneEntries + e - listed) : listed++;
      starts_[slot] = empty ? kNoRow<Index> : own.starts[e];
      sources_[slot] = {first_source + own.sources[e], first_source + own.sources[e + 1]};
    }
    if (lane_id() == kWarpSize - 1) {
      starts_[listed] = own.starts[kLaneEntries];
      starts_[kTileEntries + 1] = kNoRow<Index>;
      sources_[listed] = {kNoRow<Index>, kNoRow<Index> + 1};
    }
  }

  // Each lane follows a run of the rows.
  __device__ __forceinline__ void find_sources(Index first_row, uint32_t rows,
                                               Index* sources) const {
    // An odd length spreads the lanes over the banks.
    const uint32_t run = (rows + kWarpSize - 1) / kWarpSize | 1, begin = lane_id() * run;
    if (begin >= rows) return;
    const Index row = first_row + begin;
    const uint32_t entry = find_in_tile(starts_, row);
    const Vector<Index, 2>* next_bounds = sources_ + entry + 1;
    const Index* next_start = starts_ + entry + 1;
    Index first = next_bounds[-1].element[0], end = next_bounds[-1].element[1], until = *next_start;
    Index source = first + (end - first > 1 ? (row - next_start[-1]) % (end - first) : 0);
    // The last run may pass the last row, which the window has room for.
    sources[begin] = source;
#pragma unroll 2
    for (uint32_t i = 1; i < run; ++i) {
      if (++source == end) source = first;
      if (row + i == until) {
        const Vector<Index, 2> bounds = *next_bounds++;
        source = first = bounds.element[0], end = bounds.element[1], until = *++next_start;
      }
      sources[begin + i] = source;
    }
  }

 private:
  Vector<Index, 2> sources_[kTileEntries + 1];
  Index starts_[kTileEntries + 2];
};

}  // namespace jaxops::cuda
