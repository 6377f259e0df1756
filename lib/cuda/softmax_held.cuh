// Softmax with a few elements of a row in each thread's registers. Along an inner axis,
// neighbouring threads take neighbouring rows.
#pragma once

#include "cuda/softmax_team.cuh"

namespace jaxops::cuda {

constexpr int kHeldThreads = 256;

// Threads skip what they do not hold this many at a time.
constexpr int kFewHeld = 4;

// A thread takes a very short row alone. A block's few elements for each thread suit small arrays,
// whose time is all latency. Both forms number their rows in 31 bits.
template <class T, bool kLinear>
constexpr int held_capacity(Sharing sharing) {
  if (sharing == Sharing::kBlocks) return 128 / sizeof(Real<T>) / (1 + kLinear);
  return sharing == Sharing::kThread ? 2 * kFewHeld : kFewHeld;
}

template <class T, bool kLinear, Sharing kSharing, int kHeld = held_capacity<T, kLinear>(kSharing)>
__global__ void __launch_bounds__(kHeldThreads,
                                  kSharing == Sharing::kBlocks || sizeof(T) == 8 ? 3 : 6 - kLinear)
    softmax_held(const __grid_constant__ Softmax p, const __grid_constant__ TeamShape shape) {
  using Float = Real<T>;
  using BlockTeam = Team<kHeldThreads / kWarpSize * kMaxColumns, kSharing>;
  const BlockTeam team(shape);
  if (team.exchange() == Exchange::kCluster) cluster_arrive();
  const bool exists = team.row < p.rows();
  const std::conditional_t<kSharing == Sharing::kBlocks, int64_t, uint32_t> index =
      exists ? team.row : 0;
  const int32_t begin = team.part * shape.part_size + team.lane;
  const auto held_before = [&](int32_t end) {
    return static_cast<int32_t>(end - begin + team.lanes() - 1) >> team.lanes_log2();
  };
  const int32_t count =
      exists ? held_before(smaller<uint32_t>((team.part + 1) * shape.part_size, p.n)) : 0;
  const auto each_held = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (i > 0 && i % kFewHeld == 0 && i << team.lanes_log2() >= shape.part_size) break;
      visit(i);
    }
  };

  // These loads do not wait for the row's length or mask.
  const int64_t first = p.first_of_row(index) + begin * p.inner.value;
  const int64_t step = p.inner.value << team.lanes_log2();
  T given_x[kHeld], given_y[kHeld];
  const auto load = [&](const void* array, T(&given)[kHeld]) {
    const T* from = static_cast<const T*>(array) + first;
    each_held([&](int i) {
      if (i < count) given[i] = *from;
      from = advanced(from, step);
    });
  };
  load(p.x, given_x);
  if (kLinear) load(p.y, given_y);
  const SoftmaxRowInfo<Float> row = p.row<Float>(index);
  const SoftmaxBlanks<Float> blanks(p.mode, row.scale);
  const int32_t unmasked = larger(smaller(count, held_before(row.length)), 0);
  uint32_t kept = (uint64_t{1} << unmasked) - 1;
  if (row.where) {
#pragma unroll kFewHeld
    for (int i = 0; i < unmasked; ++i)
      kept ^= uint32_t{!row.where[(begin + (i << team.lanes_log2())) * p.where.step]} << i;
  }

  RowReduction<Float, kLinear, BlockTeam> reduction(team, p.mode, row.scale);
  Float x[kHeld], y[kHeld];
  each_held([&](int i) {
    x[i] = kept >> i & 1 ? widen(given_x[i]) : blanks.x;
    y[i] = kLinear && kept >> i & 1 ? widen(given_y[i]) : blanks.y;
    reduction.observe(x[i]);
  });
  const auto for_each = [&](auto visit) { each_held([&](int i) { visit(x[i], y[i]); }); };
  if (!reduction.finish(for_each, p.rows())) return;

  reduction.with_result([&](auto result) {
    each_held([&](int i) { x[i] = kept >> i & 1 ? result(x[i], y[i]) : blanks.out; });
  });
  visit_softmax_out<T>(p.out_type, [&]<class Out>(Out) {
    Out* out = static_cast<Out*>(p.out) + first;
    each_held([&](int i) {
      if (i < count) *out = narrow<Out>(x[i]);
      out = advanced(out, step);
    });
  });
}

}  // namespace jaxops::cuda
