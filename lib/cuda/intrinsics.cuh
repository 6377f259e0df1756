// Instructions that CUDA C++ has no plain spelling for.
#pragma once

#include <cstdint>

namespace jaxops::cuda {

__device__ __forceinline__ char* dynamic_shared_memory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

// NaN if either is.
__device__ __forceinline__ float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// The lanes whose low byte equals this lane's. Eight votes are faster than match.any, and written
// like this each takes three instructions.
__device__ __forceinline__ uint32_t lanes_with_same_byte(uint32_t byte) {
  uint32_t same = ~0u;
#pragma unroll
  for (uint32_t bit = 1; bit < 256; bit *= 2) {
    uint32_t agreeing;
    asm volatile(
        "{ .reg .pred set; setp.ne.u32 set, %1, 0;"
        "  vote.sync.ballot.b32 %0, set, 0xffffffff; @!set not.b32 %0, %0; }"
        : "=r"(agreeing)
        : "r"(byte & bit));
    same &= agreeing;
  }
  return same;
}

// Within two units in the last place. Subnormal results are zero.
__device__ __forceinline__ float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

}  // namespace jaxops::cuda
