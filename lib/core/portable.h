// Integer helpers that compile for both host and device.
#pragma once

#include <cstdint>
#include <cstring>

// Always inlined, so that no out-of-line copy is compiled for one CPU instruction set and then
// shared by the linker with code that must run on another.
#ifdef __CUDACC__
#define JAXOPS_INLINE __host__ __device__ __forceinline__
#else
#define JAXOPS_INLINE inline __attribute__((always_inline))
#endif
// The same for a lambda.
#define JAXOPS_INLINED __attribute__((always_inline))

// A short kernel spends much of its time fetching instructions, so rare code is kept out of its
// way.
#ifdef __CUDA_ARCH__
#define JAXOPS_NO_UNROLL _Pragma("unroll 1")
#define JAXOPS_RARE __host__ __device__ __noinline__ inline
#else
#define JAXOPS_NO_UNROLL
#define JAXOPS_RARE JAXOPS_INLINE
#endif

namespace jaxops {

template <class To, class From>
JAXOPS_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
JAXOPS_INLINE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
JAXOPS_INLINE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

JAXOPS_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

JAXOPS_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

constexpr int ceil_log2(int64_t n) {
  int bits = 0;
  while ((int64_t{1} << bits) < n) ++bits;
  return bits;
}

constexpr int64_t ceil_pow2(int64_t n) { return int64_t{1} << ceil_log2(n); }

constexpr int64_t floor_pow2(int64_t n) { return ceil_pow2(n + 1) / 2; }

// 0 for 0.
constexpr int floor_pow2_log2(int64_t n) { return ceil_log2(floor_pow2(n)); }

}  // namespace jaxops
