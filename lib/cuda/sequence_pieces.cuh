// Gives each warp an equal piece of an item's result to write, however uneven its sequences are.
// Work counts the units written, and a fixed cost between one tile's and the next's.
#pragma once

#include "cuda/search.cuh"
#include "cuda/sequence_tiles.cuh"

namespace jaxops::cuda {

template <class Index>
class Pieces {
 public:
  TileTable<Index> table;

  // A piece is 1 to `most_steps` steps of a warp: more only once the GPU is full.
  Pieces(const Sequences& s, int64_t row_units, int step, int most_steps)
      : table(s), row_units_(row_units) {
    const int64_t units = s.total_rows * row_units;
    const int64_t filling =
        ceil_div(s.items * ceil_div(units, step) * kWarpSize, ceil_div(few_elements(), 2));
    size_ = step * std::min<int64_t>({filling, most_steps, kMostMet * kTileEntries / step});
    tile_cost_ = std::min<uint32_t>(size_, kTileEntries);
    slack_ = kWarpSize - ceil_div(size_, tile_cost_);
    const int64_t pieces = ceil_div(units + int64_t{table.tiles - 1} * tile_cost_, size_);
    item_blocks_ = Divisor<uint32_t>(ceil_div(pieces, kTileWarps));
    warps_ = std::min<int64_t>(std::max<int64_t>(pieces, table.tiles), kTileWarps);
  }

  int64_t item_blocks() const { return item_blocks_.value; }
  Grid grid() const { return {table.sequences.items * item_blocks(), warps_ * kWarpSize}; }

  // The whole block calls it. `visit(item, sequences, begin, end)` gets this warp's units of each
  // tile.
  template <class Unit, class Visit>
  __device__ __forceinline__ void for_each_tile(const Unit* x, Visit visit) const {
    const Sequences& s = table.sequences;
    const auto [item, block] = item_blocks_.divide(blockIdx.x);
    const ItemStarts<Index> starts = table.of_item(item);
    const Index low = (Index{block} * kTileWarps + threadIdx.x / kWarpSize) * size_;
    // Each lane looks at one tile.
    const uint32_t first = tile_near(starts, low), tile = first + lane_id();
    const Index cost = Index{tile} * tile_cost_;
    Reach<Index> before{}, through{};
    if (tile < table.tiles) before = starts[tile], through = starts[tile + 1];
    const Index begin = larger<Index>(before.expanded * row_units_ + cost, low),
                end = smaller<Index>(through.expanded * row_units_ + cost, low + size_);
    uint32_t met = __ballot_sync(kAllLanes, begin < end);
    if (!met) return;

    // The tiles are taken in turn, so their rows of x start coming now, if they are few enough.
    const Index first_row = __shfl_sync(kAllLanes, before.source, __ffs(met) - 1),
                units = (__shfl_sync(kAllLanes, through.source, floor_log2(met)) - first_row) *
                        row_units_;
    const uint32_t line = lane_id() * (kLineBytes / sizeof(Unit));
    if (line < units && units <= size_ - tile_cost_ * (__popc(met) - 1))
      prefetch(x + ((Index{item} * s.rows + first_row) * row_units_ + line));

#pragma unroll 1
    for (; met; met &= met - 1) {
      const int lane = __ffs(met) - 1;
      const auto of_tile = [&](Index value) { return __shfl_sync(kAllLanes, value, lane); };
      LaneSequences<Index> own(s, item, first + lane);
      own.place(of_tile(before.expanded), s.total_rows);
      visit(item, own, of_tile(begin - cost), of_tile(end - cost));
    }
  }

 private:
  // Tiles that one piece can meet.
  static constexpr int kMostMet = 24;

  // Fewer than `slack_` before the first tile whose work ends after `position`.
  __device__ __forceinline__ uint32_t tile_near(const ItemStarts<Index>& starts,
                                                Index position) const {
    return search_with_lanes(table.spans > 1 ? table.tiles : 0, slack_, [&](uint32_t tile) {
      return starts[tile].expanded * row_units_ + Index{tile - 1} * tile_cost_ <= position;
    });
  }

  Index row_units_;
  Divisor<uint32_t> item_blocks_;
  uint32_t size_, tile_cost_, slack_;
  int warps_;
};

}  // namespace jaxops::cuda
