// The forward pass over unmasked rows so short that setting up a row would cost more than the row.
// A thread holds whole rows of kRow elements in registers, or a vector of a row that is a power of
// two of lanes long. The array must be whole vectors.
#pragma once

#include <numeric>

#include "cuda/softmax_team.cuh"

namespace jaxops::cuda {

constexpr int kTinyThreads = 256, kMaxTinyRow = 8;

// A thread takes groups of whole rows and whole vectors.
template <class T, int kRow>
constexpr int kTinyGroup = std::lcm(kRow, Vector<T>::kSize);

template <class T, int kRow>
constexpr int kTinyGroups = kTinyGroup<T, kRow> == Vector<T>::kSize ? 2 : 1;

template <class T, int kRow>
__global__ void __launch_bounds__(kTinyThreads)
    softmax_tiny(const __grid_constant__ Softmax p, int lanes) {
  constexpr int N = Vector<T>::kSize, kGroup = kTinyGroup<T, kRow>, kGroups = kTinyGroups<T, kRow>;
  const int64_t size = p.outer * p.n;
  const int64_t first = (int64_t{blockIdx.x} * kGroups * kTinyThreads + threadIdx.x) * kGroup;
  Vector<T> vectors[kGroups][kGroup / N];
#pragma unroll
  for (int g = 0; g < kGroups; ++g) {
#pragma unroll
    for (int v = 0; v < kGroup / N; ++v) {
      const int64_t at = first + g * kTinyThreads * kGroup + v * N;
      vectors[g][v] = load_aligned(static_cast<const T*>(p.x) + smaller(at, size - N));
    }
  }
  const float sign = p.negate ? -1 : 1;
  SoftmaxForward<ThreadMath<float>> row(
      p.temperature.data ? sign / *static_cast<const float*>(p.temperature.data) : sign);
  const bool log = p.mode == SoftmaxMode::kLogSoftmax;
  if (kRow != N) lanes = 1;
#pragma unroll
  for (int g = 0; g < kGroups; ++g) {
    float results[kGroup / N][N];
#pragma unroll
    for (int begin = 0; begin < kGroup; begin += kRow) {
      const auto x = [&](int j) {
        return widen(vectors[g][(begin + j) / N].element[(begin + j) % N]);
      };
      float max = row.with_sign(x(0)), terms[kRow], sum = 0;
#pragma unroll
      for (int j = 1; j < kRow; ++j) max = std::fmax(max, row.with_sign(x(j)));
      row.set_max(reduce_lanes(max, lanes, [](float a, float b) { return std::fmax(a, b); }));
#pragma unroll
      for (int j = 0; j < kRow; ++j) sum += terms[j] = row.term(x(j));
      row.set_sum(sum_lanes(sum, lanes), log);
#pragma unroll
      for (int j = 0; j < kRow; ++j)
        results[(begin + j) / N][(begin + j) % N] =
            log ? row.result(x(j), true) : terms[j] * row.factor;
    }
    // A thread's several vectors are handed round the warp, so that each store is contiguous.
    constexpr int kVectors = kGroup / N;
    __shared__ Vector<T> staged[kVectors > 1 ? kTinyThreads * kVectors : 1];
    if constexpr (kVectors > 1) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v)
        store_aligned(staged[threadIdx.x * kVectors + v].element, narrow_all<T>(results[v]));
      __syncwarp();
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int moved = v * kWarpSize + lane_id() - lane_id() * kVectors;
      const int64_t at = first + g * kTinyThreads * kGroup + moved * N;
      if (at >= size) continue;
      store_aligned(static_cast<T*>(p.out) + at,
                    kVectors > 1 ? load_shared(staged + threadIdx.x * kVectors + moved)
                                 : narrow_all<T>(results[v]));
    }
  }
}

}  // namespace jaxops::cuda
