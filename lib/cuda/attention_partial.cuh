// Merges attention over parts of a context (see kPartialExtra).
#pragma once

#include "cuda/vector.cuh"

namespace jaxops::cuda {

// Four columns of a row's partial result.
struct Partial {
  Vector<float> sums{};
  float max = -kInfinity<float>, total = 0;

  __device__ static Partial merged(const float* row, int size, int column, int count, int stride) {
    Partial all;
#pragma unroll 4
    for (int i = 0; i < count; ++i) all.max = fmaxf(all.max, row[i * stride + size]);
    const float base = all.max == -kInfinity<float> ? 0 : all.max;
#pragma unroll 4
    for (int i = 0; i < count; ++i, row += stride) {
      const float weight = fast_exp(row[size] - base);
      const auto sums = *reinterpret_cast<const Vector<float>*>(row + column);
      all.total += weight * row[size + 1];
#pragma unroll
      for (int e = 0; e < 4; ++e) all.sums.element[e] += weight * sums.element[e];
    }
    return all;
  }

  __device__ void merge_lanes(int lanes) {
    const float highest = reduce_lanes(max, lanes, [](float a, float b) { return fmaxf(a, b); });
    const float weight = fast_exp(max - (highest == -kInfinity<float> ? 0 : highest));
    total = sum_lanes(weight * total, lanes);
#pragma unroll
    for (float& sum : sums.element) sum = sum_lanes(weight * sum, lanes);
  }

  template <class T>
  __device__ void finish(T* out) {
    const float factor = total == 0 ? 0 : 1 / total;
#pragma unroll
    for (float& sum : sums.element) sum *= factor;
    store_aligned(out, narrow_all<T>(sums.element));
  }
};

}  // namespace jaxops::cuda
