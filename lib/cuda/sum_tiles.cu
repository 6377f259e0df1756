// The transpose of expand: a sum over the factors that repeat, in a fixed order.
#include "cuda/expansion_plans.h"
#include "cuda/launch.h"
#include "cuda/vector.cuh"

namespace jaxops::cuda {
namespace {

constexpr int kThreads = 256;

// What a thread loads at a time: one element, a vector of neighbouring sums' terms, or a vector
// from a contiguous run of one sum's terms.
enum class Terms { kScalar, kColumns, kRun };

template <class Index>
struct TileSums {
  AxisWalk<Divisor<Index>, Index> sums, terms;
  Divisor<Index> parts, run_vectors;
  Index outputs, loads, part_loads, run;  // an output is one sum, or a vector of them
  int lanes_log2;                         // that share an output
};

template <class T, Terms kTerms, class Index>
__global__ void __launch_bounds__(kThreads)
    sum_tiles(const __grid_constant__ TileSums<Index> shape, const T* __restrict__ tiled, T* out,
              Real<T>* partials) {
  constexpr int kLoad = kTerms == Terms::kScalar ? 1 : Vector<T>::kSize;
  constexpr int kOut = kTerms == Terms::kColumns ? kLoad : 1, kBatch = kLoad == 1 ? 8 : 4;
  const auto [group, part] = shape.parts.divide(blockIdx.x);
  const uint32_t lanes = 1u << shape.lanes_log2, lane = threadIdx.x & (lanes - 1);
  const Index output = group * (kThreads >> shape.lanes_log2) + (threadIdx.x >> shape.lanes_log2);
  const Index base = shape.sums.offset(smaller<Index>(output, shape.outputs - 1) * kOut);
  const Index end = smaller<Index>((part + 1) * shape.part_loads, shape.loads);

  const auto load_at = [&](Index offset) {
    return *reinterpret_cast<const Vector<T, kLoad>*>(tiled + (base + offset));
  };
  const auto load = [&](Index i) -> Vector<T, kLoad> {
    if constexpr (kTerms == Terms::kRun) {
      // The aligned vectors that overlap the run, without what lies outside it.
      const auto [which, vector] = shape.run_vectors.divide(i);
      const Index begin = base + shape.terms.offset(which),
                  first = (begin / kLoad + vector) * kLoad;
      if (first >= begin && first + kLoad <= begin + shape.run) return load_aligned(tiled + first);
      Vector<T> edge{};
#pragma unroll
      for (int e = 0; e < kLoad; ++e) {
        if (first + e - begin < shape.run) edge.element[e] = tiled[first + e];
      }
      return edge;
    } else {
      return load_at(shape.terms.offset(i));
    }
  };
  Vector<Real<T>, kLoad> sum{};
#pragma unroll 1
  for (Index first = part * shape.part_loads; first < end; first += kBatch * lanes) {
    Vector<T, kLoad> batch[kBatch] = {};
    if (kTerms != Terms::kRun && kBatch * lanes <= kWarpSize) {
      // The warp's sums have their terms at the same offsets, so each lane finds one of those.
      const Index own = shape.terms.offset(first + lane_id());
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const Index offset = __shfl_sync(kAllLanes, own, b * lanes + lane);
        if (first + b * lanes + lane < end) batch[b] = load_at(offset);
      }
    } else {
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (first + b * lanes + lane >= end) break;
        batch[b] = load(first + b * lanes + lane);
      }
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) add_to(sum, batch[b]);
  }

  Vector<Real<T>, kOut> total{};
#pragma unroll
  for (int e = 0; e < kLoad; ++e) total.element[e % kOut] += sum.element[e];
#pragma unroll
  for (Real<T>& each : total.element) each = sum_lanes(each, smaller<int>(lanes, kWarpSize));
  if (lanes > kWarpSize) {
    __shared__ Vector<Real<T>, kOut> of_warps[kThreads / kWarpSize];
    if (lane_id() == 0) of_warps[threadIdx.x / kWarpSize] = total;
    __syncthreads();
    for (uint32_t warp = 1; lane == 0 && warp < lanes / kWarpSize; ++warp)
      add_to(total, of_warps[threadIdx.x / kWarpSize + warp]);
  }
  if (lane != 0 || output >= shape.outputs) return;
  if (partials) {
    reinterpret_cast<Vector<Real<T>, kOut>*>(partials)[part * shape.outputs + output] = total;
  } else {
    reinterpret_cast<Vector<T, kOut>*>(out)[output] = narrow_all<T>(total.element);
  }
}

// Blocks are 8 sums by 32 lanes, so that loads fill sectors.
template <class T>
__global__ void __launch_bounds__(kThreads)
    sum_parts(const Real<T>* partials, uint32_t parts, int64_t sums, T* out) {
  constexpr int kColumns = 8, kLanes = kThreads / kColumns;
  __shared__ Real<T> of_lanes[kThreads];
  const int64_t index = int64_t{blockIdx.x} * kColumns + threadIdx.x % kColumns;
  Real<T> sum = 0;
#pragma unroll 8
  for (uint32_t part = threadIdx.x / kColumns; index < sums && part < parts; part += kLanes)
    sum += partials[part * sums + index];
  of_lanes[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= kColumns || index >= sums) return;
#pragma unroll 8
  for (uint32_t lane = 1; lane < smaller<uint32_t>(parts, kLanes); ++lane)
    sum += of_lanes[lane * kColumns + threadIdx.x];
  out[index] = narrow<T>(sum);
}

template <class T, class Index>
cudaError_t launch_typed(const SumTiles& p, int64_t parts, Real<T>* partials, cudaStream_t stream) {
  using Walk = AxisWalk<Divisor<Index>, Index>;
  constexpr int N = Vector<T>::kSize;
  const int64_t sums = p.tiling.size(false), terms = p.tiling.size(true);
  Tiling outer = p.tiling;
  const int64_t run_size = outer.take_inner(true),
                width = run_size == 1 ? Tiling(outer).take_inner(false) : 1;
  // 64-bit indices are too rare to compile the vector forms for.
  const Terms form = sizeof(Index) == 8 || terms == 0 ? Terms::kScalar
                     : run_size >= 8 * N              ? Terms::kRun
                     : width % N == 0                 ? Terms::kColumns
                                                      : Terms::kScalar;
  const int64_t run_vectors = run_size % N ? (run_size + 2 * N - 2) / N : run_size / N;
  const int64_t outputs = form == Terms::kColumns ? sums / N : sums;
  const int64_t loads = form == Terms::kRun ? terms / run_size * run_vectors : terms;
  const int64_t part_loads = ceil_div(loads, parts);

  // Lanes share an output where its terms are adjacent, and where outputs are too few.
  const int64_t adjacent = form == Terms::kRun ? kWarpSize : ceil_pow2(run_size) / 2;
  const int64_t filling = int64_t{multiprocessors()} * kMaxThreads / (outputs * parts);
  const int lanes_log2 =
      ceil_log2(std::min<int64_t>({std::max(adjacent, filling), part_loads / 4, kThreads}));
  const TileSums<Index> shape{.sums = Walk::to_tiled(p.tiling, false, 1),
                              .terms = form == Terms::kRun ? Walk::to_tiled(outer, true, run_size)
                                                           : Walk::to_tiled(p.tiling, true, 1),
                              .parts = Divisor<Index>(parts),
                              .run_vectors = Divisor<Index>(run_vectors),
                              .outputs = static_cast<Index>(outputs),
                              .loads = static_cast<Index>(loads),
                              .part_loads = static_cast<Index>(part_loads),
                              .run = static_cast<Index>(run_size),
                              .lanes_log2 = lanes_log2};
  auto kernel = sum_tiles<T, Terms::kScalar, Index>;
  if constexpr (sizeof(Index) == 4) {
    if (form == Terms::kColumns) kernel = sum_tiles<T, Terms::kColumns, Index>;
    if (form == Terms::kRun) kernel = sum_tiles<T, Terms::kRun, Index>;
  }
  T* out = static_cast<T*>(p.out);
  JAXOPS_TRY(run(kernel, {ceil_div(outputs, kThreads >> lanes_log2) * parts, kThreads}, stream,
                 shape, static_cast<const T*>(p.tiled), out, parts > 1 ? partials : nullptr));
  return parts > 1
             ? run(sum_parts<T>, {ceil_div(sums, 8), kThreads}, stream, partials, parts, sums, out)
             : cudaSuccess;
}

}  // namespace

cudaError_t launch(const SumTiles& p, Workspace workspace, cudaStream_t stream) {
  const int64_t sums = p.tiling.size(false), terms = p.tiling.size(true);
  if (sums == 0) return cudaSuccess;
  if (workspace.bytes < p.items * sum_tiles_workspace(sums / p.items, terms, byte_width(p.type)))
    return cudaErrorInvalidValue;
  // Lanes along a contiguous run already give each sum a warp.
  const int64_t lanes = Tiling(p.tiling).take_inner(true) >= kWarpSize ? kWarpSize : 1;
  const int64_t parts =
      std::min(sum_tiles_parts(sums / p.items, terms), sum_tiles_parts(sums * lanes, terms));
  return visit_float(p.type, [&]<class T>(T) {
    return visit_index(std::max(p.tiling.size(), sums), [&]<class Index>(Index) {
      return launch_typed<T, Index>(p, parts, reinterpret_cast<Real<T>*>(workspace.data), stream);
    });
  });
}

}  // namespace jaxops::cuda
