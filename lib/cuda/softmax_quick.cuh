// Softmax along the last axis with little set-up, for short rows, and for arrays so small that
// their time is all latency. Up to a warp of lanes hold a run of one row in registers and normalise
// it by its own maximum, so a row needs at most one exchange.
#pragma once

#include <optional>

#include "cuda/cluster.cuh"
#include "cuda/softmax_team.cuh"

namespace jaxops::cuda {

// What this kernel takes of a Softmax: few parameters load sooner.
template <class T>
struct QuickSoftmax {
  const T *x, *y;
  T* out;
  const float* temperature;  // one for all rows, or null
  const int32_t* lengths;    // or null
  uint32_t length_stride, rows, n;
  uint32_t row_warps;  // in each of a row's blocks. If it is 1, a block takes several rows
  Divisor<uint32_t> parts;
  bool negate;
  SoftmaxMode mode;
};

// Joins what each of the first `count` lanes finds in `parts`.
template <bool kLinear>
__device__ __forceinline__ ExpSum<float> join_parts(const ExpSum<float>* parts, uint32_t count,
                                                    SoftmaxForward<ThreadMath<float>> row) {
  ExpSum<float> own{-kInfinity<float>, 0};
  if (lane_id() < count) own = parts[lane_id()];
  if (kLinear) return {0, sum_lanes(own.sum)};
  const float max = highest_of_lanes(own.max);
  row.set_max(max);
  return {max, sum_lanes(row.rescaled(own.max, own.sum))};
}

template <class T, bool kLinear, int kHeld, int kLanes>
__global__ void __launch_bounds__(kMaxThreads)
    softmax_quick(const __grid_constant__ QuickSoftmax<T> p) {
  const bool spans_warps = kLanes == kWarpSize && p.row_warps > 1,
             clustered = kLanes == kWarpSize && p.parts.value > 1;
  if (clustered) cluster_arrive();
  const auto [block, part] = p.parts.divide(blockIdx.x);
  const uint32_t warp = threadIdx.x / kWarpSize;
  const uint32_t own_row = spans_warps ? block : global_thread<uint32_t>() / kLanes;
  const uint32_t row = smaller(own_row, p.rows - 1);
  const int32_t begin =
      (spans_warps ? part * p.row_warps + warp : 0) * kHeld * kLanes + threadIdx.x % kLanes;
  const int32_t in_row = own_row < p.rows ? p.n - begin : 0;
  const uint32_t first = row * p.n + begin;

  // These loads do not wait for the row's length.
  T given_x[kHeld], given_y[kHeld];
  const auto load = [&](const T* array, T(&given)[kHeld]) {
    const T* from = advanced(array, first);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (i * kLanes < in_row) given[i] = from[i * kLanes];
    }
  };
  load(p.x, given_x);
  if (kLinear) load(p.y, given_y);
  int32_t kept = in_row;
  if (p.lengths) kept = smaller(larger(p.lengths[row * p.length_stride], 0) - begin, in_row);
  const float scale = softmax_scale(p.negate, p.temperature);
  const SoftmaxBlanks<float> blanks(kLinear ? SoftmaxMode::kTangent : SoftmaxMode::kSoftmax, scale);

  SoftmaxForward<ThreadMath<float>> forward(scale);
  SoftmaxLinear<ThreadMath<float>> linear{scale};
  float x[kHeld], y[kHeld];
  ExpSum<float> total{-kInfinity<float>, 0};
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    x[i] = i * kLanes < kept ? widen(given_x[i]) : blanks.x;
    y[i] = kLinear && i * kLanes < kept ? widen(given_y[i]) : blanks.y;
    total.max = std::fmax(total.max, forward.with_sign(x[i]));
  }
  if constexpr (kLinear) {
    const auto add_terms = [&](SoftmaxMode mode) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) total.sum += linear.term(x[i], y[i], mode);
    };
    p.mode == SoftmaxMode::kTangent ? add_terms(SoftmaxMode::kTangent) : add_terms(p.mode);
  } else {
    // `y` keeps the terms.
    forward.set_max(total.max = highest_of_lanes(total.max, kLanes));
#pragma unroll
    for (int i = 0; i < kHeld; ++i) total.sum += y[i] = forward.term(x[i]);
  }
  total.sum = sum_lanes(total.sum, kLanes);
  const float own_max = total.max;

  if (spans_warps) {
    __shared__ ExpSum<float> of_warps[kWarpSize], of_blocks[kMaxCluster];
    if (lane_id() == 0) of_warps[warp] = total;
    __syncthreads();
    if (!clustered || warp == 0) total = join_parts<kLinear>(of_warps, p.row_warps, forward);
    if (clustered) {
      share_with_cluster(of_blocks, part, p.parts.value, threadIdx.x, blockDim.x, total);
      total = join_parts<kLinear>(of_blocks, p.parts.value, forward);
    }
  }

  T* out = advanced(p.out, first);
  const auto store = [&](float blank, auto result) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const T value = narrow<T>(i * kLanes < kept ? result(i) : blank);
      if (i * kLanes < in_row) out[i * kLanes] = value;
    }
  };
  if constexpr (kLinear) {
    linear.sum = total.sum;
    if (p.mode == SoftmaxMode::kTangent)
      return store(0, [&](int i) { return linear.result(x[i], y[i], SoftmaxMode::kTangent); });
    store(0, [&](int i) { return linear.result(x[i], y[i], p.mode); });
  } else {
    forward.set_max(total.max);
    forward.set_sum(total.sum, p.mode == SoftmaxMode::kLogSoftmax);
    if (p.mode == SoftmaxMode::kLogSoftmax)
      return store(-kInfinity<float>, [&](int i) { return forward.result(x[i], true); });
    const float factor = forward.rescaled(own_max, forward.factor);
    store(0, [&](int i) { return y[i] * factor; });
  }
}

template <class T>
QuickSoftmax<T> quick_problem(const Softmax& p, int64_t row_warps, int64_t parts) {
  return {.x = static_cast<const T*>(p.x),
          .y = static_cast<const T*>(p.y),
          .out = static_cast<T*>(p.out),
          .temperature = static_cast<const float*>(p.temperature.data),
          .lengths = static_cast<const int32_t*>(p.length.data),
          .length_stride = static_cast<uint32_t>(p.length.strides[0]),
          .rows = static_cast<uint32_t>(p.outer),
          .n = static_cast<uint32_t>(p.n),
          .row_warps = static_cast<uint32_t>(row_warps),
          .parts = Divisor<uint32_t>(parts),
          .negate = p.negate,
          .mode = p.mode};
}

constexpr int kMostQuickHeld = 20;

// For rows that fit a warp. Few lanes save instructions, but spread a warp's loads.
template <class T, bool kLinear, int kLanes = 1, int kHeld = 4>
cudaError_t launch_quick_in_warps(const Softmax& p, cudaStream_t stream) {
  constexpr int kMostHeld = kLanes == kWarpSize            ? kMostQuickHeld
                            : kLanes >= (kLinear ? 16 : 8) ? 8
                            : kLanes == 4 && !kLinear      ? 6
                                                           : 4;
  if (p.n > kLanes * kHeld) {
    if constexpr (kHeld < kMostHeld) {
      return launch_quick_in_warps<T, kLinear, kLanes, kHeld + (kHeld < 8 ? 2 : 4)>(p, stream);
    } else if constexpr (kLanes < kWarpSize) {
      return launch_quick_in_warps<T, kLinear, 2 * kLanes, kHeld == 8 ? 6 : 4>(p, stream);
    }
  }
  return run(softmax_quick<T, kLinear, kHeld, kLanes>, Grid::covering(p.outer * kLanes, 128),
             stream, quick_problem<T>(p, 1, 1));
}

// Takes the fewest elements for each thread that let all blocks run at once. Returns nothing if the
// array is too large.
template <class T, bool kLinear, int kHeld = 4>
std::optional<cudaError_t> try_quick_in_blocks(const Softmax& p, int64_t parts,
                                               cudaStream_t stream) {
  const int64_t row_warps = std::max<int64_t>(ceil_div(p.n, parts * kHeld * kWarpSize), 2);
  const int threads = std::min<int64_t>(row_warps, kWarpSize) * kWarpSize;
  // Clusters of the largest blocks do not pack well.
  const bool allows_large_blocks =
      kHeld > 8 && (parts == 1 || 2 * p.outer * parts <= multiprocessors());
  // A second wave of blocks is still faster than the other kernels.
  const bool allows_two_waves = parts == 1 && kHeld >= 16;
  const auto kernel = softmax_quick<T, kLinear, kHeld, kWarpSize>;
  if (row_warps > (allows_large_blocks ? kWarpSize : kWarpSize / 2) ||
      p.outer * parts * threads > few_elements() / (allows_two_waves ? 1 : 2) ||
      (parts > 1 && !clusters_at_once(kernel, parts, threads, 0))) {
    if constexpr (kHeld < kMostQuickHeld)
      return try_quick_in_blocks<T, kLinear, kHeld + 4>(p, parts, stream);
    return {};
  }
  return run(kernel, {p.outer * parts, threads, 0, static_cast<int>(parts)}, stream,
             quick_problem<T>(p, row_warps, parts));
}

template <class T, bool kLinear>
std::optional<cudaError_t> try_quick(const Softmax& p, cudaStream_t stream) {
  const int64_t size = p.outer * p.n;
  const bool is_large = size > kMostQuickHeld * few_elements();
  // softmax_rows reads nothing past a row's length.
  const bool reads_too_much = p.length.data && p.n >= 128 && p.n % Vector<T>::kSize == 0;
  if (size > kMaxNarrowIndex || (is_large && reads_too_much)) return {};
  // Several warps finish a row sooner, while the GPU has room for them.
  if (p.n <= (size > few_elements() ? kMostQuickHeld : 8) * kWarpSize)
    return launch_quick_in_warps<T, kLinear>(p, stream);
  if (is_large) return {};
  // Long rows are split over a cluster where the GPU has those.
  const int64_t parts = std::min<int64_t>(multiprocessors() / p.outer, kMaxCluster);
  if (p.n > 8192 && parts > 1) {
    if (const auto launched = try_quick_in_blocks<T, kLinear>(p, parts, stream)) return launched;
  }
  return try_quick_in_blocks<T, kLinear>(p, 1, stream);
}

}  // namespace jaxops::cuda
