// A warp takes a piece of the result (sequence_pieces.cuh), and copies it a tile of sequences and a
// window of rows at a time (sequence_window.cuh).
#include "cuda/launch.h"
#include "cuda/sequence_pieces.cuh"
#include "cuda/sequence_window.cuh"

namespace jaxops::cuda {
namespace {

template <class Unit, class Index>
__global__ void __launch_bounds__(kTileThreads, sizeof(Index) == 4 ? 5 : 1)
    expand_sequences(const __grid_constant__ RowCopy<Unit, Index> copy,
                     const __grid_constant__ Pieces<Index> pieces) {
  constexpr int kVectors = sizeof(Unit) == kVectorBytes ? 4 : kCopyVectors<Unit>;
  __shared__ SequenceList<Index> lists[kTileWarps];
  __shared__ typename Window<Index>::Storage windows[kTileWarps];
  SequenceList<Index>& list = lists[threadIdx.x / kWarpSize];
  auto& storage = windows[threadIdx.x / kWarpSize];
  const Sequences& s = pieces.table.sequences;
  const Index width = copy.width.value;
  const auto write = [&](Index item, const LaneSequences<Index>& own, Index begin, Index end) {
    const Index end_row = copy.width.divide(end - 1).quotient + 1;
    const Index tile_start = __shfl_sync(kAllLanes, own.starts[0], 0);
    const Index tile_end = __shfl_sync(kAllLanes, own.starts[kLaneEntries], kWarpSize - 1);
    const int32_t most_times = highest_of_lanes(own.reach.most_times);
    const bool scatters = sizeof(Unit) < kVectorBytes && !s.offsets && most_times <= 32 &&
                          end_row <= tile_end && tile_end - tile_start <= kWindowRows<Index>;
    const Index item_row = item * static_cast<Index>(s.total_rows);
    __syncwarp();
    if (scatters) {
      scatter_sources<Index>(own, item * s.rows, tile_start, most_times,
                             Window<Index>(storage, item_row + tile_start).sources);
    } else {
      list.fill(own, item * s.rows);
    }
#pragma unroll 1
    for (Index row = scatters ? tile_start : copy.width.divide(begin).quotient; row < end_row;
         row += kWindowRows<Index>) {
      const uint32_t rows = smaller<Index>(end_row - row, kWindowRows<Index>);
      const Window<Index> window(storage, item_row + row);
      __syncwarp();
      if (!scatters) list.find_sources(row, rows, window.sources);
      __syncwarp();
      copy.template write<kWarpSize, kVectors>(
          window, item_row * width + larger(begin, row * width),
          item_row * width + smaller(end, (row + rows) * width), lane_id());
    }
  };
  pieces.for_each_tile(copy.source, write);
}

}  // namespace

cudaError_t launch(const SequenceExpand& p, Workspace workspace, cudaStream_t stream) {
  const Sequences& s = p.sequences;
  if (workspace.bytes < s.items * SequencePlan{s.count}.item_bytes()) return cudaErrorInvalidValue;
  const RowCopyShape shape{.source = p.x,
                           .out = p.out,
                           .rows = s.items * s.total_rows,
                           .row_bytes = p.row_bytes,
                           .most_rows = s.items * std::max<int64_t>(s.rows, s.entries())};
  return with_row_copy(shape, [&]<class Unit, class Index>(const RowCopy<Unit, Index>& copy) {
    // Narrow rows have more set-up for each byte, and longer pieces spread it.
    Pieces<Index> pieces(s, copy.width.value, kWarpSize * copy.kUnits, copy.kUnits == 1 ? 8 : 11);
    JAXOPS_TRY(measure_tiles(pieces.table, pieces.item_blocks(), {workspace.data}, stream));
    return run(expand_sequences<Unit, Index>, pieces.grid(), stream, copy, pieces);
  });
}

}  // namespace jaxops::cuda
