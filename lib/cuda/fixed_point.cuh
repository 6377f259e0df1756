// Sums of floats that do not depend on their order, so that they can be added atomically. Each term
// is scaled by the largest of its sum, and rounded to a 64-bit integer.
#pragma once

#include "cuda/device.cuh"

namespace jaxops::cuda {

// Highest for NaN.
__device__ __forceinline__ uint32_t magnitude_bits(float x) {
  return __float_as_uint(x) & INT32_MAX;
}

// `largest` is the highest `magnitude_bits` of a sum's terms.
class FixedPoint {
 public:
  explicit FixedPoint(int64_t most_terms) : term_bits_(62 - ceil_log2(most_terms)) {}

  // Beside an infinity, only the number of infinities of each sign matters.
  __device__ int64_t encode(float term, uint32_t largest) const {
    if (largest < kInfinityBits) return __float2ll_rn(ldexpf(term, shift(largest)));
    return int64_t{term == kInfinity<float>} << 32 | (term == -kInfinity<float>);
  }

  __device__ float decode(int64_t sum, uint32_t largest) const {
    if (largest < kInfinityBits) return ldexpf(__ll2float_rn(sum), -shift(largest));
    const float magnitude = __uint_as_float(largest);
    return (sum >> 32 ? magnitude : 0) - (uint32_t(sum) || largest > kInfinityBits ? magnitude : 0);
  }

 private:
  static constexpr uint32_t kInfinityBits = 0x7f800000;

  __device__ int shift(uint32_t largest) const { return term_bits_ + 126 - int(largest >> 23); }

  int term_bits_;
};

}  // namespace jaxops::cuda
