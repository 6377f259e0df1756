// top_k for rows so short that a block's barriers and set-up would cost more than the row.
#pragma once

#include "cuda/block_sort.cuh"

namespace jaxops::cuda {

constexpr int kCountingThreads = 256;
constexpr int kCountingElements = 1024;

// A block takes several rows, and an element's place is the count of those above it.
template <class Bits>
__global__ void __launch_bounds__(kCountingThreads)
    top_k_by_counting(const ValueRanking<Bits> ranking, Divisor<uint32_t> n, uint32_t block_rows) {
  using Key = typename ValueRanking<Bits>::Key;
  __shared__ Key keys[kCountingElements];
  const int64_t first_row = int64_t{blockIdx.x} * block_rows;
  const uint32_t count = smaller<int64_t>(block_rows, ranking.problem.rows - first_row) * n.value;
  const Bits* elements = ranking.elements() + first_row * n.value;
#pragma unroll
  for (uint32_t base = 0; base < kCountingElements; base += kCountingThreads) {
    const uint32_t i = base + threadIdx.x;
    if (i < count) keys[i] = Key::of(ranking.value(elements[i]), n.divide(i).remainder);
  }
  __syncthreads();
  const uint32_t k = ranking.problem.k;
  for (uint32_t i = threadIdx.x; i < count; i += kCountingThreads) {
    const auto [row, position] = n.divide(i);
    const uint32_t above = count_above(keys + (i - position), n.value, keys[i]);
    if (above < k) ranking.write(first_row * k + (row * k + above), keys[i]);
  }
}

template <class Bits>
cudaError_t launch_counting_top_k(const ValueRanking<Bits>& ranking, cudaStream_t stream) {
  const TopK& p = ranking.problem;
  const uint32_t block_rows =
      std::min(kCountingElements / p.n, ceil_div(p.rows, multiprocessors()));
  return run(top_k_by_counting<Bits>, {ceil_div(p.rows, block_rows), kCountingThreads}, stream,
             ranking, Divisor<uint32_t>(p.n), block_rows);
}

// A bitonic sort of one rank in each lane. Lane 0 gets the highest.
template <class Rank>
__device__ __forceinline__ Rank sort_lanes(Rank rank) {
#pragma unroll
  for (int size = 2; size <= kWarpSize; size *= 2) {
#pragma unroll
    for (int bit = size / 2; bit > 0; bit /= 2) {
      const Rank other = __shfl_xor_sync(kAllLanes, rank, bit == size / 2 ? size - 1 : bit);
      rank = lane_id() & bit ? smaller(rank, other) : larger(rank, other);
    }
  }
  return rank;
}

constexpr int kRowWarps = 4;

// A warp holds a row in registers, and the k-th highest of its lanes' maxima is the cut-off.
template <class Bits, int kSteps>
__global__ void __launch_bounds__(kRowWarps* kWarpSize)
    top_k_in_warps(const ValueRanking<Bits> ranking, uint32_t capacity) {
  using Rank = RankOf<Bits>;
  using Key = typename ValueRanking<Bits>::Key;
  const int64_t row = global_thread<uint64_t>() / kWarpSize;
  if (row >= ranking.problem.rows) return;
  const uint32_t n = ranking.problem.n, k = ranking.problem.k;
  const Bits* elements = ranking.elements() + row * n;
  // Lanes rotate from step to step, so that a periodic row does not keep its best in a few.
  const auto position = [&](int step) {
    return step * kWarpSize + (lane_id() ^ step * 13 % kWarpSize);
  };

  Rank ranks[kSteps], highest = 0;
  const Bits lowest = ranking.lowest();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    // The first half of the steps is always full.
    const bool inside = (kSteps > 4 && step < kSteps / 2) || position(step) < n;
    ranks[step] = ranking.value(inside ? elements[position(step)] : lowest);
    highest = larger(highest, ranks[step]);
  }
  const Rank cutoff = __shfl_sync(kAllLanes, sort_lanes(highest), k - 1);

  // Steps come in order, so once k have survived, later ties cannot matter. That bounds the
  // survivors, and keeps out the padding, which comes after at least k real elements.
  Key* survivors =
      reinterpret_cast<Key*>(dynamic_shared_memory()) + threadIdx.x / kWarpSize * capacity;
  uint32_t count = 0;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const bool survives = ranks[step] > cutoff || (count < k && ranks[step] == cutoff);
    const uint32_t lanes = __ballot_sync(kAllLanes, survives);
    if (survives)
      survivors[count + count_lower_lanes(lanes)] = Key::of(ranks[step], position(step));
    count += __popc(lanes);
  }
  __syncwarp();
#pragma unroll 1
  for (uint32_t i = lane_id(); i < count; i += kWarpSize) {
    const uint32_t above = count_above(survivors, count, survivors[i]);
    if (above < k) ranking.write(row * k + above, survivors[i]);
  }
}

template <class Bits, int kSteps = 4>
cudaError_t launch_warp_top_k(const ValueRanking<Bits>& ranking, cudaStream_t stream) {
  const TopK& p = ranking.problem;
  if constexpr (kSteps * kWarpSize < kMaxWarpRow) {
    if (p.n > kSteps * kWarpSize) return launch_warp_top_k<Bits, 2 * kSteps>(ranking, stream);
  }
  // Fewer than k lanes hold elements above the cut-off, and ties stop within a step of the k-th.
  const uint32_t capacity = (p.k - 1) * kSteps + p.k + kWarpSize;
  const int64_t shared_bytes = kRowWarps * capacity * sizeof(typename ValueRanking<Bits>::Key);
  return run(top_k_in_warps<Bits, kSteps>,
             {ceil_div(p.rows, kRowWarps), kRowWarps * kWarpSize, shared_bytes}, stream, ranking,
             capacity);
}

}  // namespace jaxops::cuda
