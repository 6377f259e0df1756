// Vector maths for the instruction set that the including file is compiled for.
#pragma once

#include <xsimd/xsimd.hpp>

#include "core/portable.h"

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

// sum + exp(x) for x <= 0, to a relative error of 2e-7. Terms under 2^-100 count as 2^-100.
JAXOPS_INLINE Batch<float> add_exp(Batch<float> sum, Batch<float> x) {
  using Floats = Batch<float>;
  // Adding this rounds to an integer, and leaves that integer's exponent field in the low bits.
  const Floats rounder(0x1.8p23f + 127), log2e(1.442695041f);
  x = xsimd::max(x, Floats(-69.f));
  const Floats rounded = xsimd::fma(x, log2e, rounder);
  const Floats fraction = xsimd::fms(x, log2e, rounded - rounder);
  Floats power(0.00132647273f);
  for (const float coefficient : {0.00967151299f, 0.0555073358f, 0.240222424f, 0.693147004f, 1.f}) {
    power = xsimd::fma(power, fraction, Floats(coefficient));
  }
  const auto scale = xsimd::bitwise_cast<float>(xsimd::bitwise_cast<int32_t>(rounded) << 23);
  return xsimd::fma(power, scale, sum);
}

JAXOPS_INLINE Batch<double> add_exp(Batch<double> sum, Batch<double> x) {
  return sum + xsimd::exp(x);
}

}  // namespace
}  // namespace jaxops::cpu
