// GELU and its slope, in one pass.
#pragma once

#include "core/gelu.h"
#include "cpu/simd_pack.h"

namespace jaxops::cpu {
namespace {

template <class T, bool kApproximate, bool kSlope>
[[gnu::flatten]] void gelu_steps(const Real<T>* x, const Real<T>* bias, const Real<T>* tangent,
                                 int64_t n, Real<T>* out) {
  using Math = SimdMath<Real<T>, 4>;
  using V = typename Math::Value;
  for (int64_t i = 0; i < n; i += V::kSize) {
    prefetch(x + i + 512, V::kSize), prefetch(out + i + 512, V::kSize);
    const GeluTail<Math, T, kApproximate> tail(bias ? V::load(x + i) + V::load(bias + i)
                                                    : V::load(x + i));
    (kSlope ? tail.slope() * V::load(tangent + i) : tail.value()).store(out + i);
  }
}

template <class T>
void gelu_row(const T* x, const T* bias, const T* tangent, int64_t n, bool approximate, T* out) {
  using Float = Real<T>;
  constexpr int64_t kStep = SimdMath<Float, 4>::Value::kSize, kChunk = 512;
  const auto steps = approximate
                         ? (tangent ? gelu_steps<T, true, true> : gelu_steps<T, true, false>)
                         : (tangent ? gelu_steps<T, false, true> : gelu_steps<T, false, false>);
  int64_t begin = 0;
  if constexpr (std::is_same_v<T, Float>) steps(x, bias, tangent, begin = n / kStep * kStep, out);
  // What needs converting or padding goes through the L1 cache first.
  alignas(64) Float values[kChunk], tangents[kChunk];
  for (; begin < n; begin += kChunk) {
    const int64_t size = smaller(kChunk, n - begin), padded = round_up(size, kStep);
    widen_row(x + begin, size, values);
    if (bias) accumulate(bias + begin, size, values);
    if (tangent) widen_row(tangent + begin, size, tangents);
    for (int64_t i = size; i < padded; ++i) values[i] = tangents[i] = 0;
    steps(values, nullptr, tangents, padded, values);
    narrow_row(values, size, out + begin);
  }
}

}  // namespace
}  // namespace jaxops::cpu
