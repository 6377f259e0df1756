// The selection core: the best k elements of each item, in order, for any ranking.
#pragma once

#include "cuda/select_pyramid.cuh"
#include "cuda/select_walk.cuh"

namespace jaxops::cuda {

// Few items get large blocks, which finish soonest. Many get small ones, which waste least.
inline int walk_threads(const SelectPlan& plan, int64_t items) {
  const int64_t entries =
      std::max(plan.rows * plan.count(plan.levels), 3 * plan.k / 2 << plan.group_log2);
  const int64_t batches = entries / walk_batch(plan.key_bytes);
  const int64_t soonest =
      std::max(batches < 2 * kMaxThreads ? std::min<int64_t>(batches, kMaxThreads / 2) : batches,
               2 * plan.capacity);
  const int64_t filling = floor_pow2(ceil_div(int64_t{multiprocessors()} * kMaxThreads, items));
  const int64_t threads = std::max(std::min(soonest, filling), plan.capacity / 8);
  return std::clamp<int64_t>(ceil_pow2(threads), kWarpSize, kMaxThreads);
}

struct NoAmendment {
  cudaError_t operator()() const { return cudaSuccess; }
};

template <class Ranking, class Amend = NoAmendment>
cudaError_t select(const Ranking& ranking, int64_t items, SelectPlan plan, bool normalizes,
                   Workspace workspace, cudaStream_t stream, Amend amend = {}) {
  if (!plan.countable() || workspace.bytes < items * plan.item_bytes())
    return cudaErrorInvalidValue;
  JAXOPS_TRY(
      build_pyramids(ranking, plan, items * plan.rows, normalizes, workspace.data, stream, amend));

  // Buckets are gathered from a key for each thread, which the buffers must have room for.
  int threads = walk_threads(plan, items);
  if (plan.buckets && 2 * plan.capacity < threads) {
    SelectPlan grown = plan;
    grown.capacity = threads / 2;
    if (grown.arena_bytes() <= max_dynamic_shared_bytes()) plan = grown;
    threads = 2 * plan.capacity;
  }

  WalkShape shape{.arenas = workspace.data + items * plan.rows * plan.row_bytes(),
                  .arena_bytes = plan.arena_bytes(),
                  .top_count = Divisor<uint32_t>(plan.count(plan.levels)),
                  .rows = static_cast<uint32_t>(plan.rows),
                  .k = static_cast<uint32_t>(plan.k),
                  .buckets = static_cast<uint32_t>(plan.buckets),
                  .capacity = static_cast<uint32_t>(plan.capacity),
                  .top = plan.levels,
                  .group_log2 = plan.group_log2,
                  .sums = Normalizers::of(plan, normalizes, workspace.data)};
  shape.levels[0] = {reinterpret_cast<const char*>(ranking.elements()),
                     plan.n * int64_t{sizeof(*ranking.elements())}, static_cast<uint32_t>(plan.n)};
  for (int level = 1; level <= plan.levels; ++level) {
    shape.levels[level] = {workspace.data + plan.level_offset(level), plan.row_bytes(),
                           static_cast<uint32_t>(plan.count(level))};
  }
  if constexpr (Ranking::kScoresRows) {
    if (shape.arena_bytes > max_dynamic_shared_bytes()) {
      return run(walk_pyramids<Ranking, false>, {items, threads}, stream, ranking, shape);
    }
  }
  return run(walk_pyramids<Ranking, true>, {items, threads, shape.arena_bytes}, stream, ranking,
             shape);
}

}  // namespace jaxops::cuda
