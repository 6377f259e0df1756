// The transpose of expand: a sum over the factors that repeat, in a fixed order.
#include "cuda/expansion_plans.h"
#include "cuda/launch.h"
#include "cuda/sum_split.cuh"
#include "cuda/vector.cuh"

namespace jaxops::cuda {
namespace {

// What a thread loads at a time: one element, the same in longer batches, an element for each of
// several sums that are a block apart, a vector of neighbouring sums' terms, or a vector from a
// contiguous run of one sum's terms.
enum class Terms { kScalar, kManyScalars, kSpread, kColumns, kRun };

constexpr int kSpreadSums = 4;

// For a tiling with more repeating factors than any ShortWalk has axes, or more than 2^31 elements.
constexpr int kAnyAxes = 0;

template <int kAxes>
using IndexFor = std::conditional_t<kAxes == kAnyAxes, uint64_t, uint32_t>;

// An AxisWalk of at most kAxes axes, without its branches.
template <int kAxes>
struct ShortWalk {
  Divisor<uint32_t> sizes[kAxes];
  // What a step along each axis adds to the steps that it stands for along the one inside it.
  uint32_t jumps[kAxes];

  ShortWalk(const AxisWalk<Divisor<uint32_t>, uint32_t>& walk) {
    for (int axis = 0; axis < kAxes; ++axis) {
      sizes[axis] = axis + 1 < walk.axes ? walk.sizes[axis] : Divisor<uint32_t>(int64_t{1} << 31);
      jumps[axis] =
          walk.strides[axis] - (axis ? sizes[axis - 1].value * walk.strides[axis - 1] : 0);
    }
  }

  __device__ uint32_t offset(uint32_t index) const {
    uint32_t offset = index * jumps[0];
#pragma unroll
    for (int axis = 1; axis < kAxes; ++axis) {
      index = sizes[axis - 1].divide(index).quotient;
      offset += index * jumps[axis];
    }
    return offset;
  }
};

// Threads are numbered [team, column, lane], in the order of their terms in memory. Those of one
// column share an output: one sum, or a vector of them.
template <int kAxes>
struct TileSums {
  using Index = IndexFor<kAxes>;
  template <int kShort>
  using Walk =
      std::conditional_t<kAxes == kAnyAxes, AxisWalk<Divisor<Index>, Index>, ShortWalk<kShort>>;

  Walk<kAxes + 1> sums;
  Walk<kAxes> terms;
  Divisor<Index> parts, run_vectors;
  Index outputs, loads, part_loads, run;
  uint32_t teams;
  Divisor<uint32_t> columns;
  int lanes_log2;
};

// Leaves the total in the first team.
template <class Sum>
__device__ __forceinline__ void add_teams(Sum& total, uint32_t team, uint32_t teams,
                                          uint32_t team_threads) {
  Sum* totals = reinterpret_cast<Sum*>(dynamic_shared_memory());
#pragma unroll 1
  for (; teams > 1; teams = (teams + 3) / 4) {
    const uint32_t left = (teams + 3) / 4;
    if (team >= left && team < teams) totals[threadIdx.x] = total;
    __syncthreads();
#pragma unroll
    for (uint32_t i = 1; i < 4; ++i) {
      if (team < left && team + i * left < teams)
        add_to(total, totals[threadIdx.x + i * left * team_threads]);
    }
  }
}

template <class T, class Out, Terms kTerms, int kAxes>
__global__ void __launch_bounds__(2 * kSumThreads, 2)
    sum_tiles(const __grid_constant__ TileSums<kAxes> shape, const T* __restrict__ tiled, Out* out,
              Real<T>* partials) {
  using Index = IndexFor<kAxes>;
  constexpr bool kSpread = kTerms == Terms::kSpread;
  constexpr int kLoad = kTerms < Terms::kSpread ? 1 : kSpread ? kSpreadSums : Vector<T>::kSize;
  constexpr int kOut = kTerms == Terms::kColumns ? kLoad : 1;
  constexpr int kBatch = kTerms == Terms::kManyScalars ? 16 : kLoad == 1 ? 8 : 4;
  constexpr int kBases = kSpread ? kLoad : 1;
  const auto [group, part] = shape.parts.divide(blockIdx.x);
  const auto [team, column] = shape.columns.divide(threadIdx.x >> shape.lanes_log2);
  // The threads that share an output, and this one's place among them.
  const uint32_t sharing = kSpread ? 1 : shape.teams << shape.lanes_log2;
  const uint32_t place =
      kSpread ? 0 : (team << shape.lanes_log2) + (threadIdx.x & ((1u << shape.lanes_log2) - 1));
  const Index output = group * kBases * shape.columns.value + column;
  Index bases[kBases];
#pragma unroll
  for (int e = 0; e < kBases; ++e)
    bases[e] =
        shape.sums.offset(smaller<Index>(output + e * kSumThreads, shape.outputs - 1) * kOut);
  const Index base = bases[0], end = smaller<Index>((part + 1) * shape.part_loads, shape.loads);

  // Addresses are computed outside the test, or each load would fetch the shape's numbers again.
  const auto load = [&](Index i, Vector<T, kLoad>& terms) {
    if constexpr (kTerms == Terms::kRun) {
      // The aligned vectors that overlap the run, without what lies outside it.
      const auto [which, vector] = shape.run_vectors.divide(i);
      const Index begin = base + shape.terms.offset(which),
                  first = (begin / kLoad + vector) * kLoad;
      const T* from = advanced(tiled, first);
      if (i >= end) return;
      if (first >= begin && first + kLoad <= begin + shape.run) {
        terms = load_aligned(from);
        return;
      }
#pragma unroll
      for (int e = 0; e < kLoad; ++e) {
        if (first + e - begin < shape.run) terms.element[e] = from[e];
      }
    } else if constexpr (kSpread) {
      const Index offset = shape.terms.offset(i);
#pragma unroll
      for (int e = 0; e < kLoad; ++e) {
        if (i < end) terms.element[e] = tiled[bases[e] + offset];
      }
    } else {
      const T* from = advanced(tiled, base + shape.terms.offset(i));
      if (i >= end) return;
      if constexpr (kLoad == 1) {
        terms.element[0] = *from;
      } else {
        terms = load_aligned(from);
      }
    }
  };
  Vector<Real<T>, kLoad> sum{};
#pragma unroll 1
  for (Index first = part * shape.part_loads + place; first < end; first += kBatch * sharing) {
    Vector<T, kLoad> batch[kBatch] = {};
#pragma unroll
    for (int b = 0; b < kBatch; ++b) load(first + b * sharing, batch[b]);
#pragma unroll
    for (int b = 0; b < kBatch; ++b) add_to(sum, batch[b]);
  }

  if constexpr (kSpread) {
#pragma unroll
    for (int e = 0; e < kLoad; ++e) {
      if (output + e * kSumThreads < shape.outputs)
        out[output + e * kSumThreads] = narrow<Out>(sum.element[e]);
    }
    return;
  }
  Vector<Real<T>, kOut> total{};
#pragma unroll
  for (int e = 0; e < kLoad; ++e) total.element[e % kOut] += sum.element[e];
  add_across_lanes(total, 1 << shape.lanes_log2);
  add_teams(total, team, shape.teams, shape.columns.value << shape.lanes_log2);
  if (place != 0 || output >= shape.outputs) return;
  if (partials) {
    reinterpret_cast<Vector<Real<T>, kOut>*>(partials)[part * shape.outputs + output] = total;
  } else {
    reinterpret_cast<Vector<Out, kOut>*>(out)[output] = narrow_all<Out>(total.element);
  }
}

// Without kAllForms only the scalar form is compiled.
template <class T, class Out, int kAxes, bool kAllForms = kAxes != kAnyAxes>
cudaError_t launch_sums(const Tiling& tiling, const T* tiled, Out* out, int64_t most_parts,
                        Real<T>* partials, cudaStream_t stream) {
  using Index = IndexFor<kAxes>;
  using Walk = AxisWalk<Divisor<Index>, Index>;
  constexpr int N = Vector<T>::kSize;
  const int64_t sums = tiling.size(false), terms = tiling.size(true);
  Tiling outer = tiling;
  const int64_t run_size = outer.take_inner(true),
                width = run_size == 1 ? Tiling(outer).take_inner(false) : 1;
  const Terms form = !kAllForms || terms == 0             ? Terms::kScalar
                     : run_size >= 8 * N                  ? Terms::kRun
                     : width % N == 0                     ? Terms::kColumns
                     : terms < 8 && sums > few_elements() ? Terms::kSpread
                                                          : Terms::kScalar;
  const int64_t run_vectors = run_size % N ? (run_size + 2 * N - 2) / N : run_size / N;
  const int64_t output_sums = form == Terms::kColumns ? N : 1, outputs = sums / output_sums;
  const int64_t loads = form == Terms::kRun ? terms / run_size * run_vectors : terms;
  const SumSplit split = form == Terms::kSpread ? SumSplit{}
                         : form == Terms::kRun
                             ? split_sums(outputs, loads, kVectorBytes, kWarpSize, most_parts)
                             : split_sums(outputs, loads, output_sums * sizeof(T),
                                          ceil_pow2(run_size) / 2, most_parts);
  const TileSums<kAxes> shape{.sums = Walk::to_tiled(tiling, false, 1),
                              .terms = form == Terms::kRun ? Walk::to_tiled(outer, true, run_size)
                                                           : Walk::to_tiled(tiling, true, 1),
                              .parts = Divisor<Index>(split.parts),
                              .run_vectors = Divisor<Index>(run_vectors),
                              .outputs = static_cast<Index>(outputs),
                              .loads = static_cast<Index>(loads),
                              .part_loads = static_cast<Index>(ceil_div(loads, split.parts)),
                              .run = static_cast<Index>(run_size),
                              .teams = static_cast<uint32_t>(split.teams),
                              .columns = Divisor<uint32_t>(split.columns),
                              .lanes_log2 = split.lanes_log2};
  auto kernel = sum_tiles<T, Out, Terms::kScalar, kAxes>;
  if constexpr (kAllForms) {
    if (loads >= 64 * split.parts * split.teams << split.lanes_log2)
      kernel = sum_tiles<T, Out, Terms::kManyScalars, kAxes>;
    if (form == Terms::kSpread) kernel = sum_tiles<T, Out, Terms::kSpread, kAxes>;
    if (form == Terms::kColumns) kernel = sum_tiles<T, Out, Terms::kColumns, kAxes>;
    if (form == Terms::kRun) kernel = sum_tiles<T, Out, Terms::kRun, kAxes>;
  }
  const int64_t groups =
      ceil_div(outputs, split.columns * (form == Terms::kSpread ? kSpreadSums : 1));
  const int threads = round_up(split.teams * split.columns << split.lanes_log2, kWarpSize);
  const int64_t shared_bytes = split.teams > 1 ? threads * output_sums * sizeof(Real<T>) : 0;
  JAXOPS_TRY(run(kernel, {groups * split.parts, threads, shared_bytes}, stream, shape, tiled, out,
                 split.parts > 1 ? partials : nullptr));
  if (split.parts == 1) return cudaSuccess;
  Tiling of_parts;
  of_parts.add_inner_factor(split.parts, true);
  of_parts.add_inner_factor(sums, false);
  return launch_sums<Real<T>, Out, 1, false>(of_parts, partials, out, 1, nullptr, stream);
}

}  // namespace

cudaError_t launch(const SumTiles& p, Workspace workspace, cudaStream_t stream) {
  const int64_t sums = p.tiling.size(false), terms = p.tiling.size(true);
  if (sums == 0) return cudaSuccess;
  if (workspace.bytes < p.items * sum_tiles_workspace(sums / p.items, terms, byte_width(p.type)))
    return cudaErrorInvalidValue;
  const int64_t most_parts = sum_tiles_parts(sums / p.items, terms);
  const bool is_countable = std::max(p.tiling.size(), sums) <= kMaxNarrowIndex;
  const auto axes = std::ranges::count(p.tiling.factors, true, &Tiling::Factor::repeats);
  return visit_float(p.type, [&]<class T>(T) {
    const auto launch = !is_countable || axes > 6 ? launch_sums<T, T, kAnyAxes>
                        : axes > 3                ? launch_sums<T, T, 6>
                        : axes > 1                ? launch_sums<T, T, 3>
                                                  : launch_sums<T, T, 1>;
    return launch(p.tiling, static_cast<const T*>(p.tiled), static_cast<T*>(p.out), most_parts,
                  reinterpret_cast<Real<T>*>(workspace.data), stream);
  });
}

}  // namespace jaxops::cuda
