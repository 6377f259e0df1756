// Shares among a block's threads the code of lib/core that one CPU thread can run alone.
#pragma once

#include "cuda/device.cuh"

namespace jaxops::cuda {

struct BlockTeam {
  uint32_t* warp_counts;  // for `enumerate`

  __device__ int32_t member() const { return threadIdx.x; }
  __device__ int32_t size() const { return blockDim.x; }
  __device__ void sync() const { __syncthreads(); }

  // Numbers the members whose flag is set, from `count` on, and advances `count` past them.
  __device__ int32_t enumerate(bool flag, int32_t& count) const {
    uint32_t total = count;
    const int32_t number = sum_lower_threads<uint32_t>(flag, warp_counts, total);
    count = total;
    return number;
  }

  __device__ void set_bits(uint32_t& word, uint32_t bits) const { atomicOr(&word, bits); }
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
};

}  // namespace jaxops::cuda
