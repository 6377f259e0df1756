// Element types, their conversions, and dispatch from a run-time type to a template.
#pragma once

#include <cmath>
#include <type_traits>

#include "core/portable.h"

namespace jaxops {

struct BFloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

// The type that arithmetic on T is done in.
template <class T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
constexpr T kInfinity = static_cast<T>(INFINITY);

template <class T>
constexpr T kLog2e = static_cast<T>(1.4426950408889634);

JAXOPS_INLINE double widen(double x) { return x; }
JAXOPS_INLINE float widen(float x) { return x; }
JAXOPS_INLINE float widen(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

JAXOPS_INLINE float widen(Float16 x) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#else
  // Free of branches, so that it vectorises, and of subnormal floats, which XLA's threads flush.
  const uint32_t magnitude = x.bits & 0x7fffu;
  const uint32_t special = -uint32_t{magnitude >= 0x7c00u};
  const uint32_t subnormal = -uint32_t{magnitude < 0x0400u};
  const uint32_t rebiased = (magnitude << 13) + (112u << 23) + (special & (112u << 23));
  const uint32_t tiny = bit_cast<uint32_t>(static_cast<int32_t>(magnitude) * 0x1p-24f);
  const uint32_t sign = (x.bits & 0x8000u) << 16;
  return bit_cast<float>(sign | (tiny & subnormal) | (rebiased & ~subnormal));
#endif
}

// Rounds to nearest, ties to even.
template <class T>
JAXOPS_INLINE T narrow(Real<T> x) {
  if constexpr (std::is_floating_point_v<T>) {
    return x;
  } else {
    T result;
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<T, BFloat16>) {
      asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
    } else {
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
    }
#else
    const uint32_t bits = bit_cast<uint32_t>(x);
    const uint32_t magnitude = bits & 0x7fffffffu;
    const bool nan = magnitude > 0x7f800000u;
    if constexpr (std::is_same_v<T, BFloat16>) {
      result.bits = (nan ? bits | 0x400000u : bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
    } else {
      // Adding 0.5 leaves a subnormal's rounded mantissa in the low bits.
      const uint32_t tiny = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - (126u << 23);
      const uint32_t normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1)) >> 13;
      const uint32_t finite = magnitude < (113u << 23) ? tiny : smaller(normal, 0x7c00u);
      result.bits = (bits >> 16 & 0x8000u) | (nan ? 0x7e00u : finite);
    }
#endif
    return result;
  }
}

enum class FloatType { kFloat16, kBFloat16, kFloat32, kFloat64 };

constexpr int byte_width(FloatType type) {
  return type == FloatType::kFloat64 ? 8 : type == FloatType::kFloat32 ? 4 : 2;
}

// Calls `visit` with a value of the given type, which is not float64.
template <class Visit>
auto visit_narrow_float(FloatType type, Visit visit) {
  if (type == FloatType::kFloat16) return visit(Float16{});
  if (type == FloatType::kBFloat16) return visit(BFloat16{});
  return visit(float{});
}

template <class Visit>
auto visit_float(FloatType type, Visit visit) {
  return type == FloatType::kFloat64 ? visit(double{}) : visit_narrow_float(type, visit);
}

// Calls `visit` with an unsigned integer of 1, 2, 4 or 8 bytes.
template <class Visit>
auto visit_width(int bytes, Visit visit) {
  if (bytes == 1) return visit(uint8_t{});
  if (bytes == 2) return visit(uint16_t{});
  if (bytes == 4) return visit(uint32_t{});
  return visit(uint64_t{});
}

// An array of int32 or int64, where reading it is too rare to deserve a template.
struct Integers {
  void* data;
  bool wide;

  JAXOPS_INLINE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }

  JAXOPS_INLINE void set(int64_t i, int64_t value) const {
    if (wide) {
      static_cast<int64_t*>(data)[i] = value;
    } else {
      static_cast<int32_t*>(data)[i] = static_cast<int32_t>(value);
    }
  }
};

// Scratch memory that XLA allocates for a call, uninitialised.
struct Workspace {
  char* data = nullptr;
  int64_t bytes = 0;
};

}  // namespace jaxops
