// Where sequences lie in the result. Only the end of each tile of sequences is stored, and a warp
// that works on a tile scans its counts again.
//
// An item's sequences stop at their count, or where its offsets first decrease. The tile with that
// stop also holds the rest of the item's rows.
#pragma once

#include "core/sequence_expand.h"
#include "cuda/expansion_plans.h"
#include "cuda/vector.cuh"

namespace jaxops::cuda {

constexpr int kTileEntries = SequencePlan::kTileEntries, kLaneEntries = kTileEntries / kWarpSize;
constexpr int kSpanTiles = SequencePlan::kSpanTiles;
constexpr int kTileWarps = 8, kTileThreads = kTileWarps * kWarpSize;

// Counts of rows stop at the result's `total`, so they never overflow.
template <class Index>
struct AddRows {
  Index total;

  __device__ Index operator()(Index a, Index b) const { return smaller<Index>(a + b, total); }
};

// How far some tiles of an item go.
template <class Index>
struct alignas(SequencePlan::kReachBytes) Reach {
  Index expanded;       // rows of the result
  uint32_t source;      // rows of x
  uint32_t most_times;  // that any of their sequences is repeated

  __device__ Reach joined(const Reach& other, Index total) const {
    return {AddRows<Index>{total}(expanded, other.expanded), larger(source, other.source),
            larger(most_times, other.most_times)};
  }

  __device__ Reach over_lanes(Index total) const {
    return {reduce_lanes(expanded, kWarpSize, AddRows<Index>{total}), highest_of_lanes(source),
            highest_of_lanes(most_times)};
  }

  // Joined with that of each lower lane.
  __device__ Reach through_lanes(Index total) const {
    const auto highest = [](uint32_t a, uint32_t b) { return larger(a, b); };
    return {scan_lanes(expanded, AddRows<Index>{total}), scan_lanes(source, highest),
            scan_lanes(most_times, highest)};
  }
};

// A lane's neighbouring sequences of one tile. Those from the stop on are empty. The whole warp
// makes them together.
template <class Index>
struct LaneSequences {
  uint32_t sources[kLaneEntries + 1];  // bounds in x
  Index starts[kLaneEntries + 1];      // bounds in the result, from the lane's start until placed
  Reach<Index> reach;                  // this lane's part of the tile's

  __device__ __forceinline__ LaneSequences(const Sequences& s, uint32_t item, uint32_t tile) {
    const Index total = s.total_rows;
    const uint32_t first = tile * kTileEntries + lane_id() * kLaneEntries;
    const int32_t left = s.count - first;
    const int32_t* repeats = advanced(s.repeats, uint64_t{item} * uint32_t(s.count) + first);
    int32_t times[kLaneEntries], most_times = 0;
#pragma unroll
    for (int e = 0; e < kLaneEntries; ++e) times[e] = e < left ? __ldg(repeats + e) : 0;
    uint32_t stop = s.count;
    Index sizes[kLaneEntries];
    if (s.offsets) {
      const int32_t* offsets = advanced(s.offsets, uint64_t{item} * (s.count + 1u) + first);
#pragma unroll
      for (int e = 0; e <= kLaneEntries; ++e)
        sources[e] = s.clamped(e <= left ? __ldg(offsets + e) : 0);
#pragma unroll
      for (int e = kLaneEntries - 1; e >= 0; --e)
        stop = sources[e + 1] < sources[e] ? first + e : stop;
      stop = __reduce_min_sync(kAllLanes, stop);
#pragma unroll
      for (int e = 0; e < kLaneEntries; ++e) {
        const uint32_t length = first + e < stop ? sources[e + 1] - sources[e] : 0;
        sizes[e] = smaller<uint64_t>(s.expanded_size(times[e], length), total);
      }
#pragma unroll
      for (int e = 0; e <= kLaneEntries; ++e) sources[e] = first + e > stop ? s.rows : sources[e];
    } else {
#pragma unroll
      for (int e = 0; e < kLaneEntries; ++e) sizes[e] = s.expanded_size(times[e], 1);
#pragma unroll
      for (int e = 0; e <= kLaneEntries; ++e) sources[e] = smaller(first + e, stop);
    }
    starts[0] = 0;
#pragma unroll
    for (int e = 0; e < kLaneEntries; ++e) {
      starts[e + 1] = AddRows<Index>{total}(starts[e], sizes[e]);
      most_times = larger(most_times, times[e]);
    }
    reach = {stop < first + kLaneEntries ? total : starts[kLaneEntries], sources[kLaneEntries],
             static_cast<uint32_t>(most_times)};
  }

  // The tile begins at row `start` of its item's result.
  __device__ __forceinline__ void place(Index start, Index total) {
    const AddRows<Index> add{total};
    const Index lower = __shfl_up_sync(kAllLanes, scan_lanes(starts[kLaneEntries], add), 1);
    if (lane_id() > 0) start = add(start, lower);
#pragma unroll
    for (Index& each : starts) each = add(start, each);
  }
};

// A span is up to one tile for each lane of a warp. Each lane of the block's first warp gets the
// reach from the span's start through one tile.
template <class Index>
__device__ __forceinline__ Reach<Index> measure_span(const Sequences& s, uint32_t item,
                                                     uint32_t first_tile, uint32_t tiles) {
  __shared__ Reach<Index> of_tiles[kSpanTiles];
#pragma unroll 1
  for (uint32_t tile = threadIdx.x / kWarpSize; tile < tiles; tile += blockDim.x / kWarpSize) {
    const auto reach =
        LaneSequences<Index>(s, item, first_tile + tile).reach.over_lanes(s.total_rows);
    if (lane_id() == 0) of_tiles[tile] = reach;
  }
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return {};
  return (lane_id() < tiles ? of_tiles[lane_id()] : Reach<Index>{}).through_lanes(s.total_rows);
}

// How far one item has got before each of its tiles.
template <class Index>
struct ItemStarts {
  const Reach<Index>* in_span;   // through each tile, from the start of its span
  const Reach<Index>* of_spans;  // through each span
  Index total;

  __device__ __forceinline__ Reach<Index> operator[](uint32_t tile) const {
    Reach<Index> span{}, own{};
    if (tile >= kSpanTiles) span = of_spans[tile / kSpanTiles - 1];
    if (tile % kSpanTiles) own = in_span[tile - 1];
    return span.joined(own, total);
  }
};

// Each level that a block can work out for itself saves a launch.
template <class Index>
struct TileTable {
  Sequences sequences;
  uint32_t tiles, spans;
  Reach<Index>* in_span = nullptr;   // [items, tiles], or null for blocks to measure their item
  Reach<Index>* of_spans = nullptr;  // [items, spans], joined only if there are many

  explicit TileTable(const Sequences& s)
      : sequences(s), tiles(SequencePlan{s.count}.tiles()), spans(SequencePlan{s.count}.spans()) {}

  // For a kernel that gives each tile a warp.
  int64_t item_blocks() const { return ceil_div(tiles, kTileWarps); }
  int threads() const { return std::min<int64_t>(tiles, kTileWarps) * kWarpSize; }

  JAXOPS_INLINE bool has_many_spans() const { return spans > kWarpSize; }

  // The whole block calls it.
  __device__ __forceinline__ ItemStarts<Index> of_item(uint32_t item) const {
    __shared__ Reach<Index> found[kWarpSize];
    ItemStarts<Index> starts{in_span + uint64_t{item} * tiles, of_spans + uint64_t{item} * spans,
                             static_cast<Index>(sequences.total_rows)};
    if (has_many_spans()) return starts;
    Reach<Index> own{};
    if (!in_span) {
      own = measure_span<Index>(sequences, item, 0, tiles);
    } else if (threadIdx.x < kWarpSize) {
      if (lane_id() < spans) own = starts.of_spans[lane_id()];
      own = own.through_lanes(starts.total);
    }
    if (threadIdx.x < kWarpSize) found[lane_id()] = own;
    __syncthreads();
    if (!in_span) return {found, found + kSpanTiles - 1, starts.total};
    return {starts.in_span, found, starts.total};
  }
};

template <class Index>
__global__ void __launch_bounds__(kMaxThreads)
    measure_spans(const __grid_constant__ TileTable<Index> table, Divisor<uint32_t> spans) {
  const auto [item, span] = spans.divide(blockIdx.x);
  const uint32_t first = span * kSpanTiles,
                 tiles = smaller<uint32_t>(table.tiles - first, kSpanTiles);
  const Reach<Index> reach = measure_span<Index>(table.sequences, item, first, tiles);
  if (threadIdx.x < tiles)
    table.in_span[uint64_t{item} * table.tiles + first + threadIdx.x] = reach;
  if (threadIdx.x == tiles - 1) table.of_spans[blockIdx.x] = reach;
}

// A block for each item. Each thread takes a run of its spans.
template <class Index>
__global__ void __launch_bounds__(kMaxThreads)
    join_spans(const __grid_constant__ TileTable<Index> table) {
  const Index total = table.sequences.total_rows;
  Reach<Index>* spans = table.of_spans + uint64_t{blockIdx.x} * table.spans;
  const uint32_t run = (table.spans + blockDim.x - 1) / blockDim.x, begin = threadIdx.x * run,
                 end = smaller(begin + run, table.spans), warp = threadIdx.x / kWarpSize;
  Reach<Index> reach{};
  for (uint32_t span = begin; span < end; ++span) reach = reach.joined(spans[span], total);
  __shared__ Reach<Index> in_warp[kMaxThreads];
  in_warp[threadIdx.x] = reach.through_lanes(total);
  __syncthreads();
  reach = lane_id() < warp ? in_warp[(lane_id() + 1) * kWarpSize - 1] : Reach<Index>{};
  reach = reach.over_lanes(total);
  if (lane_id() > 0) reach = reach.joined(in_warp[threadIdx.x - 1], total);
  for (uint32_t span = begin; span < end; ++span)
    spans[span] = reach = reach.joined(spans[span], total);
}

// `item_blocks` is how many blocks will ask about each item.
template <class Index>
cudaError_t measure_tiles(TileTable<Index>& table, int64_t item_blocks, Carver carver,
                          cudaStream_t stream) {
  const int64_t items = table.sequences.items;
  if (table.spans == 1 &&
      (item_blocks == 1 || items * item_blocks * kTileThreads <= few_elements()))
    return cudaSuccess;
  table.in_span = carver.take<Reach<Index>>(items * table.tiles * sizeof(Reach<Index>));
  table.of_spans = carver.take<Reach<Index>>(items * table.spans * sizeof(Reach<Index>));
  const int warps = std::min<int64_t>(
      table.tiles,
      std::clamp<int64_t>(floor_pow2(few_elements() / kWarpSize / (items * table.spans)),
                          kTileWarps, kSpanTiles));
  JAXOPS_TRY(run(measure_spans<Index>, {items * table.spans, warps * kWarpSize}, stream, table,
                 Divisor<uint32_t>(table.spans)));
  if (!table.has_many_spans()) return cudaSuccess;
  const int threads = std::min<int64_t>(round_up(table.spans, kWarpSize), kMaxThreads);
  return run(join_spans<Index>, {items, threads}, stream, table);
}

}  // namespace jaxops::cuda
