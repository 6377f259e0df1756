// Searches of sorted data that take few rounds of loads.
#pragma once

#include "cuda/device.cuh"

namespace jaxops::cuda {

// The last number in [low, high] that `passes`, or else `low`. Those that pass come first. Each
// round cuts the range kWays ways.
template <int kWays, class Passes>
__device__ __forceinline__ uint32_t search_alone(uint32_t low, uint32_t high, Passes passes) {
#pragma unroll 1
  for (uint32_t step = high - low + 1; step > 1;) {
    step = (step + kWays - 1) / kWays;
    uint32_t passed = 0;
#pragma unroll
    for (int way = 1; way < kWays; ++way) passed += passes(smaller(low + way * step, high));
    low = smaller(low + passed * step, high);
  }
  return low;
}

// The same in [0, end), by a whole warp. It may stop up to `slack - 1` short.
template <class Passes>
__device__ __forceinline__ uint32_t search_with_lanes(uint32_t end, uint32_t slack, Passes passes) {
  uint32_t found = 0;
#pragma unroll 1
  for (uint32_t step = end; step > slack;) {
    step = (step + kWarpSize - 1) / kWarpSize;
    const uint32_t probe = found + (lane_id() + 1) * step;
    found += step * __popc(__ballot_sync(kAllLanes, probe < end && passes(probe)));
  }
  return found;
}

}  // namespace jaxops::cuda
