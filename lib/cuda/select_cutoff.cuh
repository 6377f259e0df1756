// Finds nearly the k-th highest of a block's bucket maxima, without sorting them.
#pragma once

#include "cuda/vector.cuh"

namespace jaxops::cuda {

// Folds `slots` maxima, each just written by some thread, into `buckets`. Returns the highest of 32
// of those that k of them reach, or T{}. Both counts are powers of two, and at least 32.
template <class T>
__device__ __forceinline__ T bucket_cutoff(T* maxima, uint32_t slots, uint32_t buckets, uint32_t k,
                                           uint32_t (&reaching_pivot)[kWarpSize]) {
  if (threadIdx.x < kWarpSize) reaching_pivot[threadIdx.x] = 0;
  __syncthreads();
  if (slots > buckets) {
    if (threadIdx.x < buckets) {
      T best = maxima[threadIdx.x];
#pragma unroll 4
      for (uint32_t slot = threadIdx.x + buckets; slot < slots; slot += buckets) {
        const T other = maxima[slot];
        best = other > best ? other : best;
      }
      maxima[threadIdx.x] = best;
    }
    __syncthreads();
  }

  const uint32_t spacing = buckets / kWarpSize;
  const T pivot = maxima[lane_id() * spacing + (lane_id() & (spacing - 1))];
  uint32_t reaching = 0;
#pragma unroll 2
  for (uint32_t i = threadIdx.x / kWarpSize; i < buckets / 4; i += blockDim.x / kWarpSize) {
    const auto four = reinterpret_cast<const Vector<T, 4>*>(maxima)[i];
#pragma unroll
    for (const T& other : four.element) reaching += !(pivot > other);
  }
  if (reaching) atomicAdd(&reaching_pivot[lane_id()], reaching);
  __syncthreads();
  reaching = reaching_pivot[lane_id()];
  const uint32_t fewest = __reduce_min_sync(kAllLanes, reaching >= k ? reaching : ~0u);
  const uint32_t winners = __ballot_sync(kAllLanes, reaching == fewest);
  const uint32_t winner = floor_log2(winners | 1);
  return winners ? maxima[winner * spacing + (winner & (spacing - 1))] : T{};
}

}  // namespace jaxops::cuda
