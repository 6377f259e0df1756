// Instructions that CUDA C++ has no plain spelling for.
#pragma once

#include "core/element.h"

namespace jaxops::cuda {

__device__ __forceinline__ char* dynamic_shared_memory() {
  // Asynchronous copies are slower into memory that does not start on a 128-byte line.
  extern __shared__ __align__(128) char memory[];
  return memory;
}

// `pointer + step`, computed here and once. The compiler may otherwise compute all of a loop's
// addresses at its start, or a shared base again for each load.
template <class T>
__device__ __forceinline__ T* advanced(T* pointer, int64_t step) {
  pointer += step;
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

constexpr int kLineBytes = 128;

// Starts bringing a line of global memory into the L2 cache.
__device__ __forceinline__ void prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Starts a 16-byte copy to shared memory. What does not exist is not read, and becomes zero.
__device__ __forceinline__ void start_copy(void* shared, const void* global, bool exists = true) {
  const uint32_t address = __cvta_generic_to_shared(shared);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(global),
               "r"(exists ? 16 : 0)
               : "memory");
}

// Waits for this thread's copies.
__device__ __forceinline__ void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Ends a group of this thread's copies. It may be empty.
__device__ __forceinline__ void end_copy_group() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

__device__ __forceinline__ void finish_all_but_last_copy_group() {
  asm volatile("cp.async.wait_group 1;" ::: "memory");
}

// Launchers ask for clusters only where the kernel was compiled for them. Publishing this thread's
// writes takes a slow fence.
__device__ __forceinline__ void cluster_arrive(bool publishes = false) {
#if __CUDA_ARCH__ >= 900
  if (publishes) {
    asm volatile("barrier.cluster.arrive.release;" ::: "memory");
  } else {
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }
#endif
}

__device__ __forceinline__ void cluster_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

// The same shared variable in another block of the cluster.
template <class T>
__device__ __forceinline__ T* in_block(T* shared, uint32_t block) {
#if __CUDA_ARCH__ >= 900
  return static_cast<T*>(__cluster_map_shared_rank(shared, block));
#else
  return shared;
#endif
}

// Rounds two floats at once. The first is in the low half.
template <class Half>
__device__ __forceinline__ uint32_t narrow_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<Half, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Of the two halves of each word. NaN loses.
template <class Half>
__device__ __forceinline__ uint32_t max_pairs(uint32_t a, uint32_t b) {
  uint32_t pair;
  if constexpr (std::is_same_v<Half, BFloat16>) {
    asm("max.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  } else {
    asm("max.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  }
  return pair;
}

// sum += a * b for a warp's fragments: 16 x 16 by 16 x 8 halves, or 16 x 8 by 8 x 8 TF32.
template <class T>
__device__ __forceinline__ void tensor_multiply_add(float (&sum)[4], const uint32_t (&a)[4],
                                                    uint32_t b0, uint32_t b1) {
#define JAXOPS_MMA(shape, type)                                                   \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type            \
               ".f32"                                                             \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, BFloat16>) {
    JAXOPS_MMA("m16n8k16", "bf16");
  } else if constexpr (std::is_same_v<T, Float16>) {
    JAXOPS_MMA("m16n8k16", "f16");
  } else {
    JAXOPS_MMA("m16n8k8", "tf32");
  }
#undef JAXOPS_MMA
}

// Within one unit in the last place.
__device__ __forceinline__ float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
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
