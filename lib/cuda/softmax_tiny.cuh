// Rows so short that setting up a row would cost more than the row. A thread holds whole rows of
// kRow elements in registers, or a vector of a row that is a power of two of lanes long. The array
// must be whole vectors.
#pragma once

#include <numeric>

#include "cuda/softmax_team.cuh"

namespace jaxops::cuda {

constexpr int kTinyThreads = 256;

// The forward pass without and with lengths, and a derivative.
enum class TinyPass { kPlain, kMasked, kLinear };

template <TinyPass kPass>
constexpr int kMaxTinyRow = kPass == TinyPass::kPlain ? 8 : 2;

// A thread takes groups of whole rows and whole vectors.
template <class T, int kRow>
constexpr int kTinyGroup = std::lcm(kRow, Vector<T>::kSize);

template <class T, int kRow>
constexpr int kTinyGroups = kTinyGroup<T, kRow> == Vector<T>::kSize ? 2 : 1;

// Replaces a row's `x` with its results.
template <bool kLinear, int kRow>
__device__ __forceinline__ void solve_tiny_row(float (&x)[kRow], const float (&y)[kRow],
                                               SoftmaxMode mode, float scale, int lanes) {
  float terms[kRow], sum = 0;
  if constexpr (kLinear) {
    SoftmaxLinear<ThreadMath<float>> row{scale, 0};
#pragma unroll
    for (int j = 0; j < kRow; ++j) row.sum += row.term(x[j], y[j], mode);
#pragma unroll
    for (int j = 0; j < kRow; ++j) x[j] = row.result(x[j], y[j], mode);
  } else {
    SoftmaxForward<ThreadMath<float>> row(scale);
    const bool log = mode == SoftmaxMode::kLogSoftmax;
    float max = row.with_sign(x[0]);
#pragma unroll
    for (int j = 1; j < kRow; ++j) max = std::fmax(max, row.with_sign(x[j]));
    row.set_max(reduce_lanes(max, lanes, [](float a, float b) { return std::fmax(a, b); }));
#pragma unroll
    for (int j = 0; j < kRow; ++j) sum += terms[j] = row.term(x[j]);
    row.set_sum(sum_lanes(sum, lanes), log);
#pragma unroll
    for (int j = 0; j < kRow; ++j) x[j] = log ? row.result(x[j], true) : terms[j] * row.factor;
  }
}

template <class T, TinyPass kPass, int kRow>
__global__ void __launch_bounds__(kTinyThreads)
    softmax_tiny(const __grid_constant__ Softmax p, int lanes) {
  constexpr int N = Vector<T>::kSize, kGroup = kTinyGroup<T, kRow>, kGroups = kTinyGroups<T, kRow>;
  constexpr bool kPlain = kPass == TinyPass::kPlain, kLinear = kPass == TinyPass::kLinear;
  const int64_t size = p.outer * p.n;
  const int64_t first_group = int64_t{blockIdx.x} * kGroups * kTinyThreads + threadIdx.x,
                first = first_group * kGroup;
  Vector<T> xs[kGroups][kGroup / N], ys[kGroups][kGroup / N];
  int32_t lengths[kGroups][kGroup / kRow];
#pragma unroll
  for (int g = 0; g < kGroups; ++g) {
#pragma unroll
    for (int v = 0; v < kGroup / N; ++v) {
      const int64_t at = smaller(first + g * kTinyThreads * kGroup + v * N, size - N);
      xs[g][v] = load_aligned(static_cast<const T*>(p.x) + at);
      ys[g][v] = kLinear ? load_aligned(static_cast<const T*>(p.y) + at) : xs[g][v];
    }
    const int64_t first_row =
        smaller((first_group + g * kTinyThreads) * (kGroup / kRow), p.outer - kGroup / kRow);
    const int32_t* given = static_cast<const int32_t*>(p.length.data);
#pragma unroll
    for (int r = 0; r < kGroup / kRow; ++r)
      lengths[g][r] = !kPlain && given ? given[(first_row + r) * p.length.strides[0]] : kRow;
  }
  const float scale = softmax_scale(p.negate, static_cast<const float*>(p.temperature.data));
  const SoftmaxBlanks<float> blanks(p.mode, scale);
  if (kRow != N || !kPlain) lanes = 1;
#pragma unroll
  for (int g = 0; g < kGroups; ++g) {
    float results[kGroup / N][N];
#pragma unroll
    for (int begin = 0; begin < kGroup; begin += kRow) {
      const int32_t length = lengths[g][begin / kRow];
      float x[kRow], y[kRow];
#pragma unroll
      for (int j = 0, e = begin; j < kRow; ++j, ++e) {
        x[j] = j < length ? widen(xs[g][e / N].element[e % N]) : blanks.x;
        y[j] = j < length ? widen(ys[g][e / N].element[e % N]) : blanks.y;
      }
      solve_tiny_row<kLinear>(x, y, p.mode, scale, lanes);
#pragma unroll
      for (int j = 0, e = begin; j < kRow; ++j, ++e)
        results[e / N][e % N] = j < length ? x[j] : blanks.out;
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
