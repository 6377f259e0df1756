// Vector maths and conversions for the instruction set that the including file is compiled for.
#pragma once

#include <xsimd/xsimd.hpp>

#include "core/element.h"
#include "cpu/prefetch.h"

namespace jaxops::cpu {
namespace {

template <class T>
using Batch = xsimd::batch<T, xsimd::best_arch>;

// Folds halves together. xsimd's reduce_max shuffles at full width, and lacks some integer types.
template <class T, int kLanes>
JAXOPS_INLINE T fold_max(const void* lanes) {
  if constexpr (kLanes == 1) {
    return *static_cast<const T*>(lanes);
  } else {
    using Half [[gnu::vector_size(sizeof(T) * kLanes / 2)]] = T;
    Half halves[2];
    memcpy(halves, lanes, sizeof(halves));
    const Half best = halves[0] > halves[1] ? halves[0] : halves[1];
    return fold_max<T, kLanes / 2>(&best);
  }
}

template <class T>
JAXOPS_INLINE T highest_lane(Batch<T> batch) {
  return fold_max<T, Batch<T>::size>(&batch);
}

// Adding this rounds to an integer, and leaves that integer's exponent field in the low bits.
constexpr float kRounder = 0x1.8p23f + 127;

JAXOPS_INLINE Batch<float> power_of_two(Batch<float> rounded) {
  return xsimd::bitwise_cast<float>(xsimd::bitwise_cast<int32_t>(rounded) << 23);
}

// 2^x for |x| <= 0.5, to a relative error of 2e-7.
template <class V, class Fma>
JAXOPS_INLINE V exp2_near_zero(const V& x, Fma fma) {
  V power(0.00132647273f);
#pragma GCC unroll 5
  for (const float coefficient : {0.00967151299f, 0.0555073358f, 0.240222424f, 0.693147004f, 1.f}) {
    power = fma(power, x, V(coefficient));
  }
  return power;
}

// Keeps NaN. x86 returns its second operand then, and xsimd does not promise an order.
template <class T>
JAXOPS_INLINE Batch<T> at_least(Batch<T> x, T lowest) {
  const Batch<T> bound(lowest);
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 4) return _mm512_max_ps(bound, x);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_max_ps(bound, x);
#endif
  return xsimd::select(x < bound, bound, x);
}

// Alternates the lanes of the lower or upper halves. On AVX-512 xsimd takes several steps for it.
template <bool kUpper, class T>
JAXOPS_INLINE Batch<T> zip(Batch<T> a, Batch<T> b) {
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 4) {
    const Batch<int32_t> lower(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    return _mm512_permutex2var_ps(a, lower + 8 * kUpper, b);
  }
#endif
  return kUpper ? xsimd::zip_hi(a, b) : xsimd::zip_lo(a, b);
}

#ifdef __AVX2__
JAXOPS_INLINE __m256i first_of_eight(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
#endif

// Copies the first `count` of a vector's lanes, and touches no memory past them. `load_first`
// gives the others the value `blank`.
template <class T>
JAXOPS_INLINE Batch<T> load_first(const T* from, int64_t count, T blank) {
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 4)
    return _mm512_mask_loadu_ps(Batch<T>(blank), (1u << count) - 1, from);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) {
    const __m256i mask = first_of_eight(count);
    return _mm256_blendv_ps(Batch<T>(blank), _mm256_maskload_ps(from, mask),
                            _mm256_castsi256_ps(mask));
  }
#endif
  if (count == Batch<T>::size) return Batch<T>::load_unaligned(from);
  T lanes[Batch<T>::size];
  for (int64_t i = 0; i < int64_t{Batch<T>::size}; ++i) lanes[i] = i < count ? from[i] : blank;
  return Batch<T>::load_unaligned(lanes);
}

template <class T>
JAXOPS_INLINE void store_first(T* to, int64_t count, const T* lanes) {
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 4)
    return _mm512_mask_storeu_ps(to, (1u << count) - 1, _mm512_loadu_ps(lanes));
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4)
    return _mm256_maskstore_ps(to, first_of_eight(count), _mm256_loadu_ps(lanes));
#endif
  for (int64_t i = 0; i < int64_t{Batch<T>::size}; ++i) {
    if (i < count) to[i] = lanes[i];
  }
}

// sum + exp(x) for x <= 0, in fewer steps. Terms under 2^-100 count as 2^-100.
JAXOPS_INLINE Batch<float> add_exp(Batch<float> sum, Batch<float> x) {
  const auto fma = [](auto a, auto b, auto c) { return xsimd::fma(a, b, c); };
  const Batch<float> log2e(kLog2e<float>);
  x = xsimd::max(x, Batch<float>(-69));
  const Batch<float> rounded = xsimd::fma(x, log2e, Batch<float>(kRounder));
  return xsimd::fma(exp2_near_zero(xsimd::fms(x, log2e, rounded - kRounder), fma),
                    power_of_two(rounded), sum);
}

JAXOPS_INLINE Batch<double> add_exp(Batch<double> sum, Batch<double> x) {
  return sum + xsimd::exp(x);
}

// Compilers do not vectorise with the float16 instructions.
#ifdef __F16C__
JAXOPS_INLINE __m256 widen_eight(const Float16* x) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(x)));
}
#endif

template <class T>
void accumulate(const T* __restrict x, int64_t n, Real<T>* __restrict sums) {
  int64_t i = 0;
#ifdef __F16C__
  if constexpr (std::is_same_v<T, Float16>) {
    for (; i + 8 <= n; i += 8)
      _mm256_storeu_ps(sums + i, _mm256_loadu_ps(sums + i) + widen_eight(x + i));
  }
#endif
  for (; i < n; ++i) sums[i] += widen(x[i]);
}

template <class T>
double sum_row(const T* x, int64_t n) {
  constexpr int64_t kLanes = 32, kChunk = 64 * kLanes;
  double total = 0;
  int64_t i = 0;
  while (i + kLanes <= n) {
    Real<T> sums[kLanes] = {};
    for (const int64_t end = smaller(n, i + kChunk); i + kLanes <= end; i += kLanes) {
      // The hardware's prefetcher stops at each page.
      prefetch(x + i + 4096 / sizeof(T), kLanes);
      accumulate(x + i, kLanes, sums);
    }
    for (int half = kLanes / 2; half > 0; half /= 2) accumulate(sums + half, half, sums);
    total += sums[0];
  }
  Real<T> rest = 0;
  for (; i < n; ++i) rest += widen(x[i]);
  return total + rest;
}

template <class T>
void narrow_row(const Real<T>* __restrict x, int64_t n, T* __restrict out) {
  int64_t i = 0;
#ifdef __F16C__
  if constexpr (std::is_same_v<T, Float16>) {
    for (; i + 8 <= n; i += 8) {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(out + i),
                       _mm256_cvtps_ph(_mm256_loadu_ps(x + i), _MM_FROUND_TO_NEAREST_INT));
    }
  }
#endif
  for (; i < n; ++i) out[i] = narrow<T>(x[i]);
}

template <class T>
void widen_row(const T* __restrict x, int64_t n, Real<T>* __restrict out) {
  int64_t i = 0;
#ifdef __F16C__
  if constexpr (std::is_same_v<T, Float16>) {
    for (; i + 8 <= n; i += 8) _mm256_storeu_ps(out + i, widen_eight(x + i));
  }
#endif
  for (; i < n; ++i) out[i] = widen(x[i]);
}

}  // namespace
}  // namespace jaxops::cpu
