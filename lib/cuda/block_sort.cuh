// A block sorts a few thousand distinct keys, highest first, with few barriers. The count is a
// run-time value, and the work follows it rather than the buffers' capacity.
#pragma once

#include "cuda/device.cuh"

namespace jaxops::cuda {

template <class Key>
__device__ __forceinline__ uint32_t count_above(const Key* keys, uint32_t count, Key mine) {
  uint32_t above = 0;
#pragma unroll 4
  for (uint32_t i = 0; i < count; ++i) above += keys[i] > mine;
  return above;
}

// Sorts each run of 2^run_log2 keys by counting, for each key, those above it.
template <class Key>
__device__ __forceinline__ void sort_runs(const Key* from, Key* to, uint32_t count, int run_log2,
                                          int helpers_log2) {
  const uint32_t helpers = 1u << helpers_log2, helper = threadIdx.x & (helpers - 1);
#pragma unroll 1
  for (uint32_t first = (threadIdx.x - lane_id()) >> helpers_log2; first < count;
       first += blockDim.x >> helpers_log2) {
    const uint32_t i = first + (lane_id() >> helpers_log2);
    const uint32_t begin = i >> run_log2 << run_log2;
    const uint32_t end = i < count ? smaller(begin + (1u << run_log2), count) : 0;
    const Key mine = from[smaller(i, count - 1)];
    uint32_t above = 0;
#pragma unroll 4
    for (uint32_t j = begin + helper; j < end; j += helpers) above += from[j] > mine;
    above = sum_lanes(above, helpers);
    if (i < count && helper == 0) to[begin + above] = mine;
  }
}

// Merges pairs of runs. Each key finds how many of the other run are above it.
template <class Key>
__device__ __forceinline__ void merge_runs(const Key* from, Key* to, uint32_t count, uint32_t run) {
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) {
    const Key mine = from[i];
    const uint32_t other = (i & -run) ^ run;
    uint32_t next_byte = other * sizeof(Key);
    const auto probe = [&](uint32_t step) {
      const Key* next =
          reinterpret_cast<const Key*>(reinterpret_cast<const char*>(from) + next_byte);
      if (next[step - 1] > mine) next_byte += step * sizeof(Key);
    };
#pragma unroll 1
    for (uint32_t step = run / 2; step > 1024; step /= 2) probe(step);
    // With a constant step, a probe is a load, a comparison and an addition.
    switch (floor_log2(run)) {
      default:
        probe(1024);
        [[fallthrough]];
      case 10:
        probe(512);
        [[fallthrough]];
      case 9:
        probe(256);
        [[fallthrough]];
      case 8:
        probe(128);
        [[fallthrough]];
      case 7:
        probe(64);
        [[fallthrough]];
      case 6:
        probe(32);
        [[fallthrough]];
      case 5:
        probe(16);
        [[fallthrough]];
      case 4:
        probe(8);
        [[fallthrough]];
      case 3:
        probe(4), probe(2), probe(1), probe(1);
    }
    to[(i & ~run) + (next_byte / uint32_t{sizeof(Key)} - other)] = mine;
  }
}

// `buffers` is two of `capacity` keys, the first with the keys to sort, which must be above Key{}
// and already visible to the block. Returns the one that holds them in order, after a barrier.
// The block's size and the capacity are powers of two.
template <class Key>
__device__ __forceinline__ const Key* block_sort(Key* buffers, uint32_t capacity, uint32_t count) {
  const int count_log2 = floor_log2(2 * count - 1), threads_log2 = floor_log2(blockDim.x);
  const int helpers_log2 = smaller(larger(threads_log2 - count_log2, 0), 3);
  // Counting beats another round of merging while it stays under about 2^14 comparisons.
  const int run_log2 = smaller(larger(14 - count_log2, 3), helpers_log2 ? 5 + helpers_log2 : 4);
  if (run_log2 < count_log2) {
#pragma unroll 1
    for (uint32_t i = count + threadIdx.x; i < 1u << count_log2; i += blockDim.x) {
      buffers[i] = buffers[capacity + i] = Key{};
    }
  }
  sort_runs(buffers, buffers + capacity, count, run_log2, helpers_log2);
  __syncthreads();
  // An offset, because swapped pointers would no longer be known to be in shared memory.
  uint32_t sorted = capacity;
  for (uint32_t run = 1u << run_log2; run < count; run *= 2, sorted ^= capacity) {
    merge_runs(buffers + sorted, buffers + (sorted ^ capacity), count, run);
    __syncthreads();
  }
  return buffers + sorted;
}

}  // namespace jaxops::cuda
