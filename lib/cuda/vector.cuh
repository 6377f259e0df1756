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

template <class T>
__device__ __forceinline__ Vector<T> load_shared(const Vector<T>* vector) {
  return bit_cast<Vector<T>>(*reinterpret_cast<const uint4*>(vector));
}

// Through whole words, or the compiler may split a store of narrow elements.
template <class T, int N>
__device__ __forceinline__ void store_aligned(T* pointer, const Vector<T, N>& vector) {
  using Words = Vector<uint32_t, sizeof(vector) / sizeof(uint32_t)>;
  *reinterpret_cast<Words*>(pointer) = bit_cast<Words>(vector);
}

// A streamed vector is the first to leave the cache, which keeps what is still being read there.
template <class T, int N>
__device__ __forceinline__ void store_aligned(T* pointer, const Vector<T, N>& vector,
                                              bool streams) {
  if constexpr (sizeof(vector) == kVectorBytes) {
    if (streams) return __stcs(reinterpret_cast<uint4*>(pointer), bit_cast<uint4>(vector));
  }
  store_aligned(pointer, vector);
}

// Bit e is set if element `first + e` lies within a row of `length`.
template <int N>
__device__ __forceinline__ uint32_t elements_within(int32_t first, int32_t length) {
  const uint32_t end = smaller(larger(length - first, 0), N), begin = larger(-first, 0);
  return ((1u << end) - 1) >> begin << begin;
}

// Stores what lies within a row of `n` elements.
template <class T, int N>
__device__ __forceinline__ void store_in_row(T* row, int32_t first, int32_t n,
                                             const Vector<T, N> vector) {
  if (first >= 0 && first + N <= n) return store_aligned(row + first, vector);
  const uint32_t mine = elements_within<N>(first, n);
#pragma unroll
  for (int e = 0; e < N; ++e) {
    if (mine >> e & 1) row[first + e] = vector.element[e];
  }
}

template <class Float, class T, int N>
__device__ __forceinline__ void add_to(Vector<Float, N>& sum, const Vector<T, N> term) {
#pragma unroll
  for (int e = 0; e < N; ++e) sum.element[e] += widen(term.element[e]);
}

// Adds up the vectors of lanes `step` apart, in each aligned set of `lanes`. The whole warp calls
// it.
template <class Float, int N>
__device__ __forceinline__ void add_across_lanes(Vector<Float, N>& sum, uint32_t lanes,
                                                 uint32_t step = 1) {
#pragma unroll 1
  for (; step < lanes; step *= 2) {
#pragma unroll
    for (Float& each : sum.element) each += __shfl_xor_sync(kAllLanes, each, step);
  }
}

template <class T, int N>
__device__ __forceinline__ Vector<T, N> narrow_all(const Real<T> (&values)[N]) {
  if constexpr (sizeof(T) == 2 && N % 2 == 0) {
    uint32_t pairs[N / 2];
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pairs[i] = narrow_pair<T>(values[2 * i], values[2 * i + 1]);
    return bit_cast<Vector<T, N>>(pairs);
  } else {
    Vector<T, N> vector;
#pragma unroll
    for (int e = 0; e < N; ++e) vector.element[e] = narrow<T>(values[e]);
    return vector;
  }
}

}  // namespace jaxops::cuda
