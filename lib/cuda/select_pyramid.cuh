// The first half of selection: one read of the rows, which builds their pyramids (see SelectPlan).
// Its cost does not depend on the values.
#pragma once

#include "cuda/vector.cuh"

namespace jaxops::cuda {

constexpr int kBuildThreads = 128;
constexpr int kTileVectors = kTileBytes / (kWarpSize * kVectorBytes);

struct PyramidLevel {
  const char* source;
  char* maxima;
  char* partials;                           // null unless the rows are logits to normalise
  int64_t source_stride, workspace_stride;  // bytes from row to row
  uint32_t n, tiles;
  Divisor<uint32_t> tiles_per_row;
  int lanes_log2;  // in a group
};

// The levels above the first are built from values.
template <class T>
struct LevelValues {
  using Element = T;
  using Value = T;
  static constexpr bool kScoresRows = false;

  __device__ static T value(T value) { return value; }

  __device__ static T lowest() {
    if constexpr (std::is_floating_point_v<T>) return -kInfinity<T>;
    return 0;
  }
};

// Lanes hold the same elements whatever the row's alignment. Sums are then taken in one order,
// and equal beams get equal scores wherever they lie in the batch.
template <class T>
__device__ __forceinline__ void load_tile(const T* tile, uint32_t remaining, T padding,
                                          Vector<T> (&vectors)[kTileVectors]) {
  constexpr int kSize = Vector<T>::kSize, kStep = kWarpSize * kSize;
  const uint32_t first = lane_id() * kSize;
  if (misalignment(tile) == 0 && remaining >= kTileVectors * kStep) {
#pragma unroll
    for (int v = 0; v < kTileVectors; ++v) vectors[v] = load_aligned(tile + first + v * kStep);
  } else if (remaining >= kTileVectors * kStep + kSize) {
#pragma unroll
    for (int v = 0; v < kTileVectors; ++v) vectors[v] = load_unaligned(tile + first + v * kStep);
  } else {
#pragma unroll
    for (int v = 0; v < kTileVectors; ++v) {
#pragma unroll
      for (int e = 0; e < kSize; ++e) {
        const uint32_t i = first + v * kStep + e;
        vectors[v].element[e] = i < remaining ? tile[i] : padding;
      }
    }
  }
}

// A warp for each tile.
template <class Ranking>
__global__ void __launch_bounds__(kBuildThreads)
    build_level(const Ranking ranking, const PyramidLevel level) {
  using T = typename Ranking::Element;
  using Value = typename Ranking::Value;
  const uint32_t warp = global_thread<uint64_t>() / kWarpSize;
  if (warp >= level.tiles) return;
  const auto [row, tile] = level.tiles_per_row.divide(warp);
  const uint32_t begin = tile * (kTileBytes / sizeof(T)), remaining = level.n - begin;

  Vector<T> vectors[kTileVectors];
  load_tile(reinterpret_cast<const T*>(level.source + row * level.source_stride) + begin, remaining,
            ranking.lowest(), vectors);

  Value* maxima = reinterpret_cast<Value*>(level.maxima + row * level.workspace_stride);
  const int lanes = 1 << level.lanes_log2;
  Value best[kTileVectors];
#pragma unroll
  for (int v = 0; v < kTileVectors; ++v) {
    best[v] = ranking.value(vectors[v].element[0]);
#pragma unroll
    for (int e = 1; e < Vector<T>::kSize; ++e)
      best[v] = higher(best[v], ranking.value(vectors[v].element[e]));
    best[v] = highest_of_lanes(best[v], lanes);
  }
  // Lanes of a group write for different vectors, so that one store fills whole sectors.
#pragma unroll 1
  for (int v = lane_id() & (lanes - 1); v < kTileVectors; v += lanes) {
    Value mine = best[0];
#pragma unroll
    for (int other = 1; other < kTileVectors; ++other) mine = v == other ? best[other] : mine;
    const uint32_t vector = v * kWarpSize + (lane_id() & -lanes);
    if (vector * Vector<T>::kSize < remaining) {
      maxima[(tile * kTileVectors * kWarpSize + vector) >> level.lanes_log2] = mine;
    }
  }

  if constexpr (Ranking::kScoresRows) {
    if (!level.partials) return;
#pragma unroll
    for (int v = 1; v < kTileVectors; ++v) best[0] = higher(best[0], best[v]);
    const Value max = highest_of_lanes(best[0]);
    Value sums[kTileVectors] = {};
#pragma unroll
    for (int v = 0; v < kTileVectors; ++v) {
#pragma unroll
      for (int e = 0; e < Vector<T>::kSize; ++e) {
        sums[v] += fast_exp(widen(vectors[v].element[e]) - max);
      }
      if (v > 0) sums[0] += sums[v];
    }
    const Value sum = sum_lanes(sums[0]);
    auto* partials =
        reinterpret_cast<ExpSum<Value>*>(level.partials + row * level.workspace_stride);
    if (lane_id() == 0) partials[tile] = {max, sum};
  }
}

// `amend` may launch changes to the first level, before the others are built from it.
template <class Ranking, class Amend>
cudaError_t build_pyramids(const Ranking& ranking, const SelectPlan& plan, int64_t rows,
                           bool sums_exponentials, char* workspace, cudaStream_t stream,
                           Amend amend) {
  const auto build = [&]<class Source>(const Source& source, int level, const void* data,
                                       int64_t stride) {
    constexpr int kBytes = sizeof(typename Source::Element);
    const int64_t n = plan.count(level - 1), tiles = ceil_div(n * kBytes, kTileBytes);
    const PyramidLevel description{
        .source = static_cast<const char*>(data),
        .maxima = workspace + plan.level_offset(level),
        .partials = sums_exponentials ? workspace + plan.level_offset(plan.levels + 1) : nullptr,
        .source_stride = stride,
        .workspace_stride = plan.row_bytes(),
        .n = static_cast<uint32_t>(n),
        .tiles = static_cast<uint32_t>(rows * tiles),
        .tiles_per_row = Divisor<uint32_t>(tiles),
        .lanes_log2 = plan.group_log2 - ceil_log2(kVectorBytes / kBytes)};
    if (rows * tiles > INT32_MAX) return cudaErrorInvalidConfiguration;
    return run(build_level<Source>, Grid::covering(rows * tiles * kWarpSize, kBuildThreads), stream,
               source, description);
  };
  if (plan.levels)
    JAXOPS_TRY(build(ranking, 1, ranking.elements(), plan.n * sizeof(*ranking.elements())));
  JAXOPS_TRY(amend());
  for (int level = 2; level <= plan.levels; ++level) {
    JAXOPS_TRY(build(LevelValues<typename Ranking::Value>{}, level,
                     workspace + plan.level_offset(level - 1), plan.row_bytes()));
  }
  return cudaSuccess;
}

}  // namespace jaxops::cuda
