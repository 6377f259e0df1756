// Several vectors as one value, and the operations that lib/core's formulas need on it. Each step
// of a formula is issued for all the vectors in turn, which hides the latency of long chains.
#pragma once

#include "cpu/simd_math.h"

namespace jaxops::cpu {
namespace {

template <class Part, int N>
struct Pack {
  static constexpr int kSize = N * Part::size;
  Part part[N];

  Pack() = default;

  // Spelled out, because GCC copies a whole aggregate through memory in 16-byte pieces.
  JAXOPS_INLINE Pack(const Pack& other) { *this = other; }

  JAXOPS_INLINE Pack& operator=(const Pack& other) {
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) part[i].data = other.part[i].data;
    return *this;
  }

  template <class Number>
    requires std::is_arithmetic_v<Number>
  JAXOPS_INLINE Pack(Number value) {
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i)
      part[i].data = Part(static_cast<typename Part::value_type>(value)).data;
  }

  JAXOPS_INLINE static Pack load(const typename Part::value_type* from) {
    Pack pack;
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i)
      pack.part[i].data = Part::load_unaligned(from + i * Part::size).data;
    return pack;
  }

  JAXOPS_INLINE void store(typename Part::value_type* to) const {
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) part[i].store_unaligned(to + i * Part::size);
  }

  template <class Function, class... Others>
  JAXOPS_INLINE auto map(Function function, const Others&... others) const {
    Pack<decltype(function(part[0], others.part[0]...)), N> result;
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) result.part[i].data = function(part[i], others.part[i]...).data;
    return result;
  }

#define JAXOPS_PACK_OPERATOR(op)                                        \
  JAXOPS_INLINE friend auto operator op(const Pack& a, const Pack& b) { \
    return a.map([](Part x, Part y) { return x op y; }, b);             \
  }
  JAXOPS_PACK_OPERATOR(+)
  JAXOPS_PACK_OPERATOR(-)
  JAXOPS_PACK_OPERATOR(*)
  JAXOPS_PACK_OPERATOR(/)
  JAXOPS_PACK_OPERATOR(<)
  JAXOPS_PACK_OPERATOR(>=)
  JAXOPS_PACK_OPERATOR(==)
#undef JAXOPS_PACK_OPERATOR

  JAXOPS_INLINE Pack operator-() const {
    return map([](Part x) { return -x; });
  }
};

template <class T, int N>
struct SimdMath {
  using Float = T;
  using Part = Batch<T>;
  using Value = Pack<Part, N>;

  JAXOPS_INLINE static Value fma(const Value& a, const Value& b, const Value& c) {
    return a.map([](Part x, Part y, Part z) { return xsimd::fma(x, y, z); }, b, c);
  }

  template <class Mask>
  JAXOPS_INLINE static Value select(const Mask& mask, const Value& a, const Value& b) {
    return a.map([](Part x, Part y, auto which) { return xsimd::select(which, x, y); }, b, mask);
  }

  // Either may be returned if one is NaN.
  JAXOPS_INLINE static Value min(const Value& a, const Value& b) {
    return a.map([](Part x, Part y) { return xsimd::min(x, y); }, b);
  }
  JAXOPS_INLINE static Value max(const Value& a, const Value& b) {
    return a.map([](Part x, Part y) { return xsimd::max(x, y); }, b);
  }

  JAXOPS_INLINE static Value copysign(const Value& a, const Value& b) {
    return a.map([](Part x, Part y) { return xsimd::copysign(x, y); }, b);
  }
  JAXOPS_INLINE static Value abs(const Value& a) {
    return a.map([](Part x) { return xsimd::abs(x); });
  }
  JAXOPS_INLINE static Value positive_part(const Value& a) {
    return a.map([](Part x) { return at_least(x, T{0}); });
  }
  JAXOPS_INLINE static Value reciprocal(const Value& a) { return Value(1) / a; }
  JAXOPS_INLINE static Value log(const Value& a) {
    return a.map([](Part x) { return xsimd::log(x); });
  }

  JAXOPS_INLINE static Value exp2(const Value& a) {
    if constexpr (sizeof(T) == 8) {
      return a.map([](Part x) { return xsimd::exp2(x); });
    } else {
      // For arguments below 128. It keeps NaN, and is exactly 0 from -126.5 down.
      const Value x = a.map([](Part x) { return at_least(x, -127.f); }), rounded = x + kRounder;
      return exp2_near_zero(x - (rounded - kRounder), fma) *
             rounded.map([](Part x) { return power_of_two(x); });
    }
  }

  // The C library's, which keeps its accuracy in the tail.
  JAXOPS_INLINE static Value erfc(const Value& a) {
    T lanes[Value::kSize];
    a.store(lanes);
    for (T& lane : lanes) lane = ::erfc(lane);
    return Value::load(lanes);
  }
};

}  // namespace
}  // namespace jaxops::cpu
