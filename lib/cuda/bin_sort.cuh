// A faster sort than block_sort for hundreds of keys whose ranks are spread out, as the highest of
// a row usually are: keys go to bins by rank, and are then counted against their own bin only.
#pragma once

#include "cuda/block_sort.cuh"

namespace jaxops::cuda {

struct BinSortCounters {
  uint32_t lowest, highest, crowded;
  uint32_t warp_totals[kMaxThreads / kWarpSize];
};

// Takes block_sort's buffers and 2 * capacity words of scratch. Calls `emit(place, key)` for each
// key, unless some bin is too full: then it returns false, with the keys as they were.
template <class Key, class Emit>
__device__ __forceinline__ bool bin_sort(Key* buffers, uint32_t capacity, uint32_t count,
                                         uint32_t* scratch, BinSortCounters& counters, Emit emit) {
  constexpr uint32_t kFullestBin = 96;
  uint32_t *starts = scratch, *slots = scratch + capacity;
  Key* binned = buffers + capacity;
  const auto each = [](uint32_t size, auto visit) {
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < size; i += blockDim.x) visit(i);
  };

  if (threadIdx.x == 0) counters.lowest = ~0u, counters.highest = counters.crowded = 0;
  each(capacity, [&](uint32_t bin) { starts[bin] = 0; });
  uint32_t lowest = ~0u, highest = 0;
  each(count, [&](uint32_t i) {
    lowest = smaller(lowest, buffers[i].rank());
    highest = larger(highest, buffers[i].rank());
  });
  __syncthreads();
  atomicMin(&counters.lowest, lowest);
  atomicMax(&counters.highest, highest);
  __syncthreads();
  highest = counters.highest;
  const int shift =
      larger(floor_log2((highest - counters.lowest) | 1) + 1 - floor_log2(capacity), 0);
  const auto bin_of = [&](const Key& key) { return (highest - key.rank()) >> shift; };
  each(count, [&](uint32_t i) {
    slots[i] = atomicAdd(&starts[bin_of(buffers[i])], 1u);
    if (slots[i] == kFullestBin) atomicMax(&counters.crowded, 1u);
  });
  __syncthreads();
  if (counters.crowded) return false;

  const uint32_t share = larger(capacity / blockDim.x, 1u), first = threadIdx.x * share;
  const uint32_t last = smaller(first + share, capacity);
  uint32_t mine = 0, total = 0;
  for (uint32_t bin = first; bin < last; ++bin) mine += starts[bin];
  uint32_t start = sum_lower_threads(mine, counters.warp_totals, total);
  for (uint32_t bin = first; bin < last; ++bin) {
    const uint32_t size = starts[bin];
    starts[bin] = start;
    start += size;
  }
  __syncthreads();
  each(count, [&](uint32_t i) { binned[starts[bin_of(buffers[i])] + slots[i]] = buffers[i]; });
  __syncthreads();
  each(count, [&](uint32_t i) {
    const Key key = binned[i];
    const uint32_t bin = bin_of(key), begin = starts[bin];
    const uint32_t end = bin + 1 < capacity ? starts[bin + 1] : count;
    emit(begin + count_above(binned + begin, end - begin, key), key);
  });
  return true;
}

}  // namespace jaxops::cuda
