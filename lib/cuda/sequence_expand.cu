#include "cuda/copy_rows.cuh"
#include "cuda/launch.h"
#include "cuda/sequence_layout.cuh"

namespace jaxops::cuda {
namespace {

// Up to this many sequences of one item, each block scans them itself, which saves a launch.
constexpr int kMaxScannedInPlace = 1022;
static_assert(kCopyThreads == kScanThreads);

// A block's rows, which it first labels with their entries.
constexpr int kMaxBlockRows = 4096;

// Each sequence marks its first row, and a running maximum spreads the marks.
template <class Index>
__device__ __forceinline__ void label_by_marking(const Index* starts, uint32_t entries,
                                                 Index first_row, uint32_t rows, uint32_t* labels) {
  __shared__ uint32_t of_warps[kCopyThreads / kWarpSize];
  using Four = Vector<uint32_t, 4>;
  Four* fours = reinterpret_cast<Four*>(labels);
  const uint32_t steps = (rows + 4 * kCopyThreads - 1) / (4 * kCopyThreads);
#pragma unroll 1
  for (uint32_t step = 0; step < steps; ++step) fours[step * kCopyThreads + threadIdx.x] = {};
  __syncthreads();
  // The loads of a batch come before its stores, which the compiler cannot tell apart from them.
  constexpr int kBatch = 4;
#pragma unroll 1
  for (uint32_t first = threadIdx.x; first < entries; first += kBatch * kCopyThreads) {
    Index bounds[kBatch][2] = {};
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const Index* start = starts + first + b * kCopyThreads;
      if (first + b * kCopyThreads < entries) bounds[b][0] = start[0], bounds[b][1] = start[1];
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const Index start = larger(bounds[b][0], first_row);
      if (smaller<Index>(bounds[b][1], first_row + rows) > start)
        labels[start - first_row] = first + b * kCopyThreads;
    }
  }
  __syncthreads();
  Four* own = fours + threadIdx.x * steps;
  uint32_t highest = 0;
#pragma unroll 1
  for (uint32_t step = 0; step < steps; ++step) {
    for (const uint32_t label : own[step].element) highest = larger(highest, label);
  }
  // Marks rise, so the nearest lower lane that has one has the highest.
  const uint32_t lower = __ballot_sync(kAllLanes, highest) & ((1u << lane_id()) - 1);
  const uint32_t nearest = __shfl_sync(kAllLanes, highest, floor_log2(lower | 1));
  highest = highest_of_lanes(highest);
  if (lane_id() == 0) of_warps[threadIdx.x / kWarpSize] = highest;
  __syncthreads();
  highest = highest_of_lanes(lane_id() < threadIdx.x / kWarpSize ? of_warps[lane_id()] : 0);
  if (lower) highest = nearest;
#pragma unroll 1
  for (uint32_t step = 0; step < steps; ++step) {
    Four four = own[step];
    for (uint32_t& label : four.element) label = highest = larger(highest, label);
    own[step] = four;
  }
}

// For rows among so many empty sequences that looking at each would take longer.
template <class Index>
__device__ __forceinline__ void label_by_searching(const Index* starts, uint32_t entries,
                                                   Index first_row, uint32_t rows,
                                                   uint32_t* labels) {
  constexpr int kBatch = 4;
#pragma unroll 1
  for (uint32_t row = threadIdx.x * kBatch; row < rows; row += kCopyThreads * kBatch) {
    Vector<uint32_t, kBatch> found{};
#pragma unroll 1
    for (uint32_t step = 1u << floor_log2(entries); step > 0; step /= 2) {
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const uint32_t probe = smaller(found.element[b] + step, entries - 1);
        if (starts[probe] <= first_row + row + b) found.element[b] = probe;
      }
    }
    reinterpret_cast<Vector<uint32_t, kBatch>*>(labels)[row / kBatch] = found;
  }
}

template <class Index>
struct ExpandedRows {
  Sequences sequences;
  LayoutTables<Index> tables;  // null for each block to make its own
  Divisor<Index> per_item;

  struct InBlock {
    LayoutTables<Index> tables;
    const Divisor<Index>& per_item;
    const uint32_t* labels;
    Index first_row, first_entry;

    __device__ __forceinline__ Index source_row(Index row) const {
      const Index entry = first_entry + labels[row - first_row];
      const auto [item, sequence] = per_item.divide(entry);
      if (sequence + 1 == per_item.value) return kNoRow<Index>;
      if (!tables.sources) return entry - item;
      const Index source = tables.sources[entry];
      return source + (row - tables.starts[entry]) % (tables.sources[entry + 1] - source);
    }
  };

  __device__ __forceinline__ InBlock for_rows(Index first, Index last) const {
    __shared__ __align__(16) uint32_t labels[kMaxBlockRows];
    LayoutTables<Index> used = tables;
    if constexpr (sizeof(Index) == 4) {
      if (!tables.starts) {
        Index* own = reinterpret_cast<Index*>(dynamic_shared_memory());
        used = {own, sequences.offsets ? own + per_item.value + 1 : nullptr};
        const SpanScan scan(sequences, 0, 0, per_item.value);
        scan.write(0, scan.find_end(), used, labels);
        __syncthreads();
      }
    }
    Index low = 0, high = sequences.items * per_item.value - 1;
    if (tables.index) {
      const Index next = (last >> tables.index_log2) + 1;
      low = tables.index[first >> tables.index_log2];
      if (next << tables.index_log2 < sequences.items * sequences.total_rows)
        high = tables.index[next];
    }
    const uint32_t entries = high - low + 1, rows = last - first + 1;
    if (entries <= 8 * kMaxBlockRows) {
      label_by_marking(used.starts + low, entries, first, rows, labels);
    } else {
      label_by_searching(used.starts + low, entries, first, rows, labels);
    }
    __syncthreads();
    return {used, per_item, labels, first, low};
  }
};

}  // namespace

cudaError_t launch(const SequenceExpand& p, Workspace workspace, cudaStream_t stream) {
  const Sequences& s = p.sequences;
  const SequencePlan plan{s.count, s.total_rows, p.row_bytes, false};
  if (workspace.bytes < s.items * plan.item_bytes()) return cudaErrorInvalidValue;
  // A round is 8192 bytes, or 4096 of rows that are not whole words, so a block's rows fit its
  // labels.
  const RowCopyShape shape{.source = p.x,
                           .out = p.out,
                           .rows = s.items * s.total_rows,
                           .row_bytes = p.row_bytes,
                           .most_rows = s.items * std::max<int64_t>(s.rows, s.entries()),
                           .rounds = p.row_bytes < 64 ? 1 : 2};
  const auto with_map = [&]<class Index>(Index, auto launch) {
    ExpandedRows<Index> map{s, {}, Divisor<Index>(s.entries())};
    const bool small =
        s.items == 1 && s.count <= kMaxScannedInPlace && s.total_rows * p.row_bytes <= 4 << 20;
    Carver carver{workspace.data};
    if (!small || sizeof(Index) == 8) JAXOPS_TRY(lay_out(s, plan, carver, map.tables, stream));
    return launch(map, map.tables.starts ? 0 : 2 * (s.entries() + 1) * sizeof(Index));
  };
  return launch_copy_rows(shape, with_map, stream);
}

cudaError_t launch(const RunningTotal& p, Workspace workspace, cudaStream_t stream) {
  const Sequences& s = p.sequences;
  const SequencePlan plan{s.count, s.total_rows, 0, false};
  if (workspace.bytes < s.items * plan.item_bytes()) return cudaErrorInvalidValue;
  Carver carver{workspace.data};
  LayoutTables<uint32_t> tables{reinterpret_cast<uint32_t*>(p.out), nullptr, nullptr, 0, false};
  return lay_out(s, plan, carver, tables, stream);
}

}  // namespace jaxops::cuda
