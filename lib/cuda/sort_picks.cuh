// A stable sort of gather's picks by the row that they name.
#pragma once

#include "cuda/search.cuh"

namespace jaxops::cuda {

struct SortedPicks {
  int32_t* order;    // [items, m], with nothing to read past the picks that are in range
  uint32_t* starts;  // [items, n + 1]: the first of them that names each row, or a later one
};

constexpr int kOwnedRows = 256;

// For few picks, in one launch: a block reads them all, and places those that name its own rows.
template <class Signed>
__global__ void __launch_bounds__(kMaxThreads)
    sort_by_owners(const __grid_constant__ RowPicks picks, Divisor<uint32_t> item_blocks,
                   uint32_t warp_picks, SortedPicks sorted) {
  __shared__ uint32_t counts[kMaxThreads / kWarpSize][kOwnedRows], starts[kOwnedRows],
      warp_totals[kWarpSize];
  const auto [item, block] = item_blocks.divide(blockIdx.x);
  const uint32_t warp = threadIdx.x / kWarpSize, first_row = block * kOwnedRows;
  const int64_t first_pick = item * picks.m;
  uint32_t* warp_counts = counts[warp];
  // Rows out of range become the highest.
  const auto for_each_pick = [&](auto visit) {
    constexpr int kBatch = 8;
    const uint32_t end = smaller<uint32_t>((warp + 1) * warp_picks, picks.m);
#pragma unroll 1
    for (uint32_t first = warp * warp_picks; first < end; first += kBatch * kWarpSize) {
      const uint32_t pick = first + lane_id();
      const Signed* from =
          advanced(static_cast<const Signed*>(picks.indices.data), first_pick + pick);
      const int32_t left = end - pick;
      Signed indices[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b)
        indices[b] = b * kWarpSize < left ? __ldg(from + b * kWarpSize) : picks.n;
#pragma unroll
      for (int b = 0; b < kBatch; ++b) visit(pick + b * kWarpSize, picks.row_named(indices[b]));
    }
  };

  for (uint32_t own = lane_id(); own < kOwnedRows; own += kWarpSize) warp_counts[own] = 0;
  __syncwarp();
  uint32_t below = 0;
  for_each_pick([&](uint32_t, uint32_t row) {
    below += row < first_row;
    if (row - first_row < kOwnedRows) atomicAdd(&warp_counts[row - first_row], 1u);
  });
  uint32_t total = 0, in_row = 0;
  sum_lower_threads(below, warp_totals, total);
  if (threadIdx.x < kOwnedRows) {
#pragma unroll 8
    for (uint32_t each = 0; each < blockDim.x / kWarpSize; ++each) {
      const uint32_t count = counts[each][threadIdx.x];
      counts[each][threadIdx.x] = in_row;
      in_row += count;
    }
  }
  const uint32_t start = sum_lower_threads(in_row, warp_totals, total);
  if (threadIdx.x < kOwnedRows && first_row + threadIdx.x <= picks.n)
    sorted.starts[item * (picks.n + 1) + first_row + threadIdx.x] = starts[threadIdx.x] = start;
  __syncthreads();

  for_each_pick([&](uint32_t pick, uint32_t row) {
    const uint32_t own = smaller<uint32_t>(row - first_row, kOwnedRows);
    if (!__any_sync(kAllLanes, own < kOwnedRows)) return;
    const uint32_t same = __match_any_sync(kAllLanes, own);
    const uint32_t place = own < kOwnedRows ? warp_counts[own] + count_lower_lanes(same) : 0;
    __syncwarp();
    if (own < kOwnedRows) {
      if (same >> lane_id() == 1) warp_counts[own] = place + 1;
      sorted.order[first_pick + starts[own] + place] = pick;
    }
    __syncwarp();
  });
}

template <class Key>
__global__ void make_keys(const RowPicks picks, Key* keys) {
  const uint64_t i = global_thread<uint64_t>();
  if (i >= picks.items * picks.m) return;
  const int64_t row = picks.row(i);
  keys[i] = row < 0 ? picks.n : row;
}

template <class Key>
__global__ void find_starts(const RowPicks picks, AnyDivisor item_starts, const Key* sorted,
                            uint32_t* starts) {
  const int64_t i = global_thread<int64_t>();
  const auto [item, row] = item_starts.divide(i);
  if (item >= picks.items) return;
  const Key *keys = sorted + item * picks.m, key = row;
  starts[i] = search_alone<4>(0, picks.m, [&](uint32_t count) { return keys[count - 1] < key; });
}

template <class Key>
cudaError_t sort_by_keys(const RowPicks& picks, const ScatterPlan& plan, SortedPicks sorted,
                         Carver carver, cudaStream_t stream) {
  constexpr int kThreads = 256;
  Key* keys = carver.take<Key>(picks.items * plan.keys_bytes);
  Key* sorted_keys = carver.take<Key>(picks.items * plan.keys_bytes);
  JAXOPS_TRY(
      run(make_keys<Key>, Grid::covering(picks.items * picks.m, kThreads), stream, picks, keys));
  const TopK sort{keys,         sorted_keys,
                  sorted.order, picks.items,
                  picks.m,      picks.m,
                  sizeof(Key),  NumberKind::kUnsigned,
                  false,        static_cast<int>(ceil_div(ceil_log2(picks.n + 1), 8))};
  JAXOPS_TRY(launch(sort, {carver.next, picks.items * plan.sort_bytes}, stream));
  return run(find_starts<Key>, Grid::covering(picks.items * (picks.n + 1), kThreads), stream, picks,
             AnyDivisor(picks.n + 1), sorted_keys, sorted.starts);
}

inline cudaError_t sort_picks(const RowPicks& picks, const ScatterPlan& plan, SortedPicks sorted,
                              Carver carver, cudaStream_t stream) {
  const int64_t blocks = ceil_div(picks.n + 1, kOwnedRows);
  // A block's fixed work is like that of reading 8192 picks, and placing a pick costs far more than
  // reading it.
  if (picks.m <= std::min<int64_t>(8192 + 512 * blocks, 32768) &&
      picks.items * blocks * std::max<int64_t>(picks.m, 8192) <= 32 * few_elements()) {
    const int warps =
        std::clamp<int64_t>(ceil_div(picks.m, 256), kOwnedRows / kWarpSize, kWarpSize);
    return run(picks.indices.wide ? sort_by_owners<int64_t> : sort_by_owners<int32_t>,
               {picks.items * blocks, warps * kWarpSize}, stream, picks, Divisor<uint32_t>(blocks),
               round_up(ceil_div(picks.m, warps), kWarpSize), sorted);
  }
  return visit_width(plan.key_bytes, [&]<class Key>(Key) {
    return sort_by_keys<Key>(picks, plan, sorted, carver, stream);
  });
}

}  // namespace jaxops::cuda
