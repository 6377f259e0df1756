// Writes out the bounds of every sequence.
#pragma once

#include "cuda/sequence_tiles.cuh"

namespace jaxops::cuda {

// The last two are written only if they are not null.
template <class Index>
struct SequenceBounds {
  Index* starts;         // [items, count + 1], in the item's result
  uint32_t* sources;     // [items, count + 1], in its x. They never decrease
  uint32_t* most_times;  // [items]. No sequence has more repeats
};

// The whole warp calls it.
template <class Index>
__device__ __forceinline__ void write_tile_bounds(const Sequences& s, uint32_t item, uint32_t tile,
                                                  const Reach<Index>& before,
                                                  const SequenceBounds<Index>& bounds) {
  LaneSequences<Index> own(s, item, tile);
  own.place(before.expanded, s.total_rows);
  const uint32_t first = tile * kTileEntries + lane_id() * kLaneEntries;
  // A tile writes the bound at its end. If the offsets decrease in its last sequence, the next tile
  // would put that bound after the padding.
  const bool skips_first = s.offsets && tile > 0 && lane_id() == 0,
             adds_last = s.offsets && lane_id() == kWarpSize - 1;
  const int32_t left = s.count - first;
  const auto store = [&]<class T>(T* to, const T(&values)[kLaneEntries + 1]) {
    to += item * s.entries() + first;
    if (adds_last && kLaneEntries <= left) to[kLaneEntries] = values[kLaneEntries];
    Vector<T, kLaneEntries> vector;
#pragma unroll
    for (int e = 0; e < kLaneEntries; ++e) vector.element[e] = values[e];
    if (!skips_first && misalignment(to) == 0 && kLaneEntries - 1 <= left)
      return store_aligned(to, vector);
#pragma unroll
    for (int e = 0; e < kLaneEntries; ++e) {
      if (e >= skips_first && e <= left) to[e] = values[e];
    }
  };
  store(bounds.starts, own.starts);
#pragma unroll
  for (uint32_t& source : own.sources) source = larger(source, before.source);
  if (bounds.sources) store(bounds.sources, own.sources);
}

template <class Index>
__global__ void __launch_bounds__(kTileThreads)
    write_bounds(const __grid_constant__ TileTable<Index> table, Divisor<uint32_t> item_blocks,
                 const SequenceBounds<Index> bounds, uint32_t least_times) {
  const auto [item, block] = item_blocks.divide(blockIdx.x);
  const ItemStarts<Index> starts = table.of_item(item);
  if (bounds.most_times) {
    const uint32_t most_times = starts[table.tiles].most_times;
    if (block == 0 && threadIdx.x == 0) bounds.most_times[item] = most_times;
    if (most_times < least_times) return;
  }
#pragma unroll 1
  for (uint32_t tile = block * kTileWarps + threadIdx.x / kWarpSize; tile < table.tiles;
       tile += item_blocks.value * kTileWarps)
    write_tile_bounds(table.sequences, item, tile, starts[tile], bounds);
}

// `table` is measured. An item with no sequence repeated `least_times` gets only its `most_times`.
template <class Index>
cudaError_t find_bounds(const TileTable<Index>& table, const SequenceBounds<Index>& bounds,
                        uint32_t least_times, cudaStream_t stream) {
  const int64_t items = table.sequences.items;
  const int64_t blocks = std::min(table.item_blocks(), ceil_div(6 * multiprocessors(), items));
  return run(write_bounds<Index>, {items * blocks, table.threads()}, stream, table,
             Divisor<uint32_t>(blocks), bounds, least_times);
}

}  // namespace jaxops::cuda
