// Shares among a block's threads the code of lib/core that one CPU thread can run alone.
#pragma once

#include "cuda/device.cuh"

namespace jaxops::cuda {

struct BlockTeam {
  __device__ int32_t member() const { return threadIdx.x; }
  __device__ int32_t size() const { return blockDim.x; }
  __device__ void sync() const { __syncthreads(); }

  // Numbers the members whose flag is set, from `count` on, and advances `count` past them.
  __device__ int32_t enumerate(bool flag, int32_t& count) const {
    if (size() == kWarpSize) {
      const uint32_t flagged = __ballot_sync(kAllLanes, flag), before = count;
      count += __popc(flagged);
      return before + count_lower_lanes(flagged);
    }
    __shared__ uint32_t warp_counts[kMaxThreads / kWarpSize];
    uint32_t total = count;
    const int32_t number = sum_lower_threads<uint32_t>(flag, warp_counts, total);
    count = total;
    return number;
  }

  // Returns the word as it was.
  __device__ uint32_t set_bits(uint32_t& word, uint32_t bits) const {
    return atomicOr(&word, bits);
  }
  __device__ void clear_bits(uint32_t& word, uint32_t bits) const { atomicAnd(&word, ~bits); }

  // NaN is highest. As integers, the bits of negative floats run backwards.
  __device__ void raise(float& max, float value) const {
    const int32_t bits = value != value ? INT32_MAX : __float_as_int(value);
    if (bits >= 0) {
      atomicMax(reinterpret_cast<int32_t*>(&max), bits);
    } else {
      atomicMin(reinterpret_cast<uint32_t*>(&max), static_cast<uint32_t>(bits));
    }
  }

  // Sets the maximum of each group that a member wants. `highest(group, lane, lanes)` is that of
  // one lane's share, and sees what all members wrote before the call.
  template <class Highest>
  __device__ void find_maxima(bool wanted, uint32_t group, float* maxima, Highest highest) const {
    constexpr int kLanes = 16;
    __shared__ uint32_t groups[kMaxThreads];
    int32_t count = 0;
    const int32_t place = enumerate(wanted, count);
    if (wanted) groups[place] = group;
    sync();
#pragma unroll 1
    for (int32_t first = (member() - lane_id()) / kLanes; first < count; first += size() / kLanes) {
      group = groups[smaller(first + lane_id() / kLanes, count - 1)];
      const float best = highest_of_lanes(highest(group, lane_id() % kLanes, kLanes), kLanes);
      if (lane_id() % kLanes == 0) maxima[group] = best;
    }
    sync();
  }
};

}  // namespace jaxops::cuda
