// The operations that lib/core's formulas need, on one GPU thread.
#pragma once

#include "cuda/device.cuh"

namespace jaxops::cuda {

template <class T>
struct ThreadMath {
  using Float = T;
  using Value = T;

  JAXOPS_INLINE static T fma(T a, T b, T c) { return std::fma(a, b, c); }
  JAXOPS_INLINE static T select(bool which, T a, T b) { return which ? a : b; }
  JAXOPS_INLINE static T min(T a, T b) { return std::fmin(a, b); }
  JAXOPS_INLINE static T abs(T a) { return std::fabs(a); }
  JAXOPS_INLINE static T copysign(T a, T b) { return std::copysign(a, b); }
  JAXOPS_INLINE static T erfc(T a) { return std::erfc(a); }
  __device__ __noinline__ static T log(T a) { return std::log(a); }
  __device__ static T exp2(T a) { return fast_exp2(a); }
  __device__ static T positive_part(T a) { return max_or_nan(a, T{0}); }

  __device__ static T reciprocal(T a) {
    if constexpr (sizeof(T) == 4) return fast_reciprocal(a);
    return 1 / a;
  }
};

}  // namespace jaxops::cuda
