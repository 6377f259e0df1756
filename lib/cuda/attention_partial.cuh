// Merges attention over parts of a context (see kPartialExtra).
#pragma once

#include "cuda/attention_plan.h"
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

  __device__ void store(float* row, int size, int column) const {
    store_aligned(row + column, sums);
    if (column == 0) row[size] = max, row[size + 1] = total;
  }

  template <class T>
  __device__ void finish(T* out) {
    const float factor = total == 0 ? 0 : 1 / total;
#pragma unroll
    for (float& sum : sums.element) sum *= factor;
    store_aligned(out, narrow_all<T>(sums.element));
  }
};

// The blocks that share out the context of the same rows. As a cluster they take turns at merging
// the rows. Otherwise a second launch merges what they leave in the workspace.
struct Splits {
  Divisor<uint32_t> count{1};
  float* workspace = nullptr;  // [blocks, rows, size + kPartialExtra]

  JAXOPS_INLINE bool is_cluster() const { return count.value > 1 && !workspace; }

  // Shared memory in which a block receives its rows' partial results.
  int64_t inbox_bytes(int rows, int size) const {
    return is_cluster() ? round_up(rows, count.value) * (size + kPartialExtra) * sizeof(float) : 0;
  }
};

// A block's partial results, in shared memory.
struct WarpPartials {
  const float* first;  // [warps, rows, 2^padded_log2 + kPartialExtra]
  int warps, rows, padded_log2;
  bool valid;

  // The whole block calls it. In a cluster, it must have called cluster_arrive once on entry.
  // `place(row, column)` is where four results go, or null if there are none.
  template <class Place>
  __device__ __forceinline__ void merge(const Splits& splits, uint32_t split, int size,
                                        float* inbox, Place place) const {
    const int padded = 1 << padded_log2, stride = padded + kPartialExtra,
              kept_stride = size + kPartialExtra;
    const bool is_cluster = splits.is_cluster();
    // This wait shows that every block has started.
    if (is_cluster) cluster_wait();
#pragma unroll 1
    for (int i = 4 * threadIdx.x; i < rows << padded_log2; i += 4 * blockDim.x) {
      const int row = i >> padded_log2, column = i & (padded - 1);
      auto* out = place(row, column);
      if (!out) continue;
      Partial all = Partial::merged(first + row * stride, padded, column, warps, rows * stride);
      if (!valid) all.total = NAN;
      if (splits.count.value == 1) {
        all.finish(out);
      } else if (!is_cluster) {
        all.store(splits.workspace + (int64_t{blockIdx.x} * rows + row) * kept_stride, size,
                  column);
      } else {
        const uint32_t owner = splits.count.divide(row).remainder;
        all.store(in_block(inbox, owner) + (row - owner + split) * kept_stride, size, column);
      }
    }
    if (!is_cluster) return;
    const bool warp_has_stored = 4 * (threadIdx.x - lane_id()) < rows << padded_log2;
    cluster_arrive(warp_has_stored);
    cluster_wait();
#pragma unroll 1
    for (int i = 4 * threadIdx.x;; i += 4 * blockDim.x) {
      const int turn = (i >> padded_log2) * splits.count.value, column = i & (padded - 1);
      if (turn + split >= rows) break;
      if (auto* out = place(turn + split, column)) {
        Partial::merged(inbox + turn * kept_stride, size, column, splits.count.value, kept_stride)
            .finish(out);
      }
    }
  }
};

}  // namespace jaxops::cuda
