// 16-byte loads, whatever the alignment of the data.
#pragma once

#include "core/gather.h"
#include "cuda/device.cuh"

namespace jaxops::cuda {

template <class T, int N = kVectorBytes / sizeof(T)>
struct alignas(N * sizeof(T) < kVectorBytes ? N * sizeof(T) : kVectorBytes) Vector {
  static constexpr int kSize = N;
  T element[N];
};

template <class T>
__device__ __forceinline__ uint32_t misalignment(const T* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % kVectorBytes;
}

template <class T>
__device__ __forceinline__ Vector<T> load_aligned(const T* pointer) {
  return bit_cast<Vector<T>>(__ldg(reinterpret_cast<const uint4*>(pointer)));
}

// Reads the two aligned vectors that start with the one `pointer` is in, so the buffer must go on
// for 32 bytes from `pointer`. Neighbouring lanes share them, and memory traffic does not grow.
template <class T>
__device__ __forceinline__ Vector<T> load_unaligned(const T* pointer) {
  const uint32_t offset = misalignment(pointer);
  const auto* aligned =
      reinterpret_cast<const uint4*>(reinterpret_cast<const char*>(pointer) - offset);
  const uint4 low = __ldg(aligned), high = __ldg(aligned + 1);
  uint32_t word[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) word[i] = offset & 8 ? word[i + 2] : word[i];
  if constexpr (sizeof(T) < 8) {
#pragma unroll
    for (int i = 0; i < 5; ++i) word[i] = offset & 4 ? word[i + 1] : word[i];
  }
  if constexpr (sizeof(T) < 4) {
#pragma unroll
    for (int i = 0; i < 4; ++i) word[i] = __funnelshift_r(word[i], word[i + 1], 8 * offset);
  }
  return bit_cast<Vector<T>>(Bytes16{{word[0], word[1], word[2], word[3]}});
}

}  // namespace jaxops::cuda
