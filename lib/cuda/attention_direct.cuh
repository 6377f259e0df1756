// Attention over so few keys that its time is all latency and set-up. Part of a warp, a block or a
// cluster takes one query, and reads all its keys and values at once. A team of lanes takes a few
// positions, and each lane a few columns of them.
#pragma once

#include <optional>

#include "cuda/attention_partial.cuh"
#include "cuda/cluster.cuh"

namespace jaxops::cuda {

constexpr int kMaxDirectThreads = 512, kLaneColumns = 8;
// So that threads, and the elements that they read, can be counted in 31 bits.
constexpr int64_t kMaxDirectWork = 1 << 25;

struct DirectShape {
  Splits splits;
  Divisor<uint32_t> query_threads, group, heads, beams, items;
  uint32_t queries;
  int lanes_log2;
  float scale;
};

// A lane's columns of one head. Those past its end are zero.
template <class T>
struct LaneColumns {
  static constexpr int kPerVector = Vector<T>::kSize;
  Vector<T> vectors[kLaneColumns / kPerVector] = {};

  // `left` is the number of columns from `first` to the end of the head.
  __device__ __forceinline__ void load(const T* first, int left) {
#pragma unroll
    for (int e = 0; e < kLaneColumns; e += kPerVector) {
      if (e < left) vectors[e / kPerVector] = load_aligned(first + e);
    }
  }

  __device__ __forceinline__ void store(T* first, int left) const {
#pragma unroll
    for (int e = 0; e < kLaneColumns; e += kPerVector) {
      if (e < left) store_aligned(first + e, vectors[e / kPerVector]);
    }
  }

  __device__ float operator[](int e) const {
    return widen(vectors[e / kPerVector].element[e % kPerVector]);
  }
};

template <class T, int kTeamPositions>
__global__ void __launch_bounds__(kMaxDirectThreads, kTeamPositions < 4 ? 2 : 1)
    attend_directly(const __grid_constant__ Attention p,
                    const __grid_constant__ DirectShape shape) {
  if (shape.splits.is_cluster()) cluster_arrive();
  const auto [index, place] = shape.query_threads.divide(global_thread<uint32_t>());
  const bool exists = index < shape.queries;
  const auto [of_head, member] = shape.group.divide(exists ? index : 0);
  const auto [of_beam, head] = shape.heads.divide(of_head);
  const auto [item, beam] = shape.beams.divide(of_beam);
  const int lanes = 1 << shape.lanes_log2, column = (threadIdx.x & (lanes - 1)) * kLaneColumns,
            left = exists ? p.size - column : 0;
  const uint32_t threads = shape.query_threads.value,
                 in_warp = smaller<uint32_t>(threads, kWarpSize);
  const auto position = [&](int i) -> int { return (i * threads + place) >> shape.lanes_log2; };

  // These loads do not wait for the cache's length.
  const T* given = static_cast<const T*>(p.given) + p.given_row(item, beam, head, 0) + column;
  LaneColumns<T> query, keys[kTeamPositions], values[kTeamPositions];
  query.load(given + member * p.size, left);
  const bool* mask = p.prompt_mask + int64_t{item} * p.prompt;
  const int32_t* slots = p.slots(item, beam);
  const float* bias = static_cast<const float*>(p.bias) + p.bias_row(item, head, member);
  uint32_t mask_or_slot[kTeamPositions] = {};
  float scores[kTeamPositions] = {};
#pragma unroll
  for (int i = 0; i < kTeamPositions; ++i) {
    const int t = position(i) - p.prompt;
    if (t < 0) mask_or_slot[i] = mask[position(i)];
    if (t >= 0 && t < p.capacity) mask_or_slot[i] = slots[t];
    if (p.bias && t < p.capacity) scores[i] = bias[position(i)];
  }
  const AttentionHead at = p.locate(shape.items.divide(item).quotient, item, head);

  const int fresh = p.appends && at.valid ? at.length - 1 : p.capacity;
  const T *fresh_key = given + p.group * p.size, *fresh_value = fresh_key + p.size;
  const auto in = [&](const void* array, int64_t first) {
    return advanced(static_cast<const T*>(array), first + column);
  };
  const T *prompt_keys = in(p.prompt_keys, at.prompt),
          *prompt_values = in(p.prompt_values, at.prompt), *cached_keys = in(p.keys, at.cache),
          *cached_values = in(p.values, at.cache);
  bool seen[kTeamPositions];
#pragma unroll
  for (int i = 0; i < kTeamPositions; ++i) {
    const int t = position(i) - p.prompt;
    seen[i] = at.valid && (t < 0 ? mask_or_slot[i] : t < at.length);
    const uint32_t slot = smaller<uint32_t>(mask_or_slot[i], p.beams - 1),
                   first = (t < 0 ? position(i) : uint32_t(t) * p.beams + slot) * p.size;
    const T *key = (t < 0 ? prompt_keys : cached_keys) + first,
            *value = (t < 0 ? prompt_values : cached_values) + first;
    keys[i].load(t == fresh ? fresh_key : key, seen[i] ? left : 0);
    values[i].load(t == fresh ? fresh_value : value, seen[i] ? left : 0);
  }

  Vector<float, kTeamPositions> products{};
#pragma unroll
  for (int i = 0; i < kTeamPositions; ++i) {
#pragma unroll
    for (int e = 0; e < kLaneColumns; ++e) products.element[i] += query[e] * keys[i][e];
  }
  add_across_lanes(products, lanes);
  float max = -kInfinity<float>;
#pragma unroll
  for (int i = 0; i < kTeamPositions; ++i) {
    scores[i] = seen[i] ? fmaf(products.element[i], shape.scale, scores[i]) : -kInfinity<float>;
    max = fmaxf(max, scores[i]);
  }
  max = highest_of_lanes(max, in_warp);
  Vector<float, kLaneColumns + 1> sums{};  // and the total weight
#pragma unroll
  for (int i = 0; i < kTeamPositions; ++i) {
    const float weight = fast_exp(scores[i] - (max == -kInfinity<float> ? 0 : max));
#pragma unroll
    for (int e = 0; e < kLaneColumns; ++e) sums.element[e] += weight * values[i][e];
    sums.element[kLaneColumns] += weight;
  }
  add_across_lanes(sums, in_warp, lanes);
  // The first team of a query or a warp has its sums.
  const auto each_partial = [&](auto visit) {
#pragma unroll
    for (int e = 0; e < kLaneColumns; e += 4) {
      const float* sum = sums.element + e;
      const float total = at.valid ? sums.element[kLaneColumns] : NAN;
      if (place % kWarpSize < lanes && e < left)
        visit(Partial{{sum[0], sum[1], sum[2], sum[3]}, max, total}, column + e);
    }
  };

  const int size = lanes * kLaneColumns, stride = size + kPartialExtra,
            warps = blockDim.x / kWarpSize;
  float* partials = reinterpret_cast<float*>(dynamic_shared_memory());
  if (threads > kWarpSize) {
    float* own = partials + threadIdx.x / kWarpSize * stride;
    each_partial([&](Partial partial, int first) { partial.store(own, size, first); });
    __syncthreads();
  }
  // No thread reads the fresh position from the cache. The last team has least to merge.
  if (fresh < p.capacity && member == 0 && place >= threads - lanes) {
    const int64_t first = p.cache_row(at, fresh, beam) + column;
    LaneColumns<T> key, value;
    key.load(fresh_key, left), value.load(fresh_value, left);
    key.store(static_cast<T*>(p.keys) + first, left);
    value.store(static_cast<T*>(p.values) + first, left);
  }

  T* out = static_cast<T*>(p.out) + int64_t{index} * p.size;
  if (threads <= kWarpSize)
    return each_partial([&](Partial partial, int first) { partial.finish(out + first); });
  WarpPartials{partials, warps, 1, floor_log2(size), at.valid}.merge(
      shape.splits, shape.splits.count.divide(blockIdx.x).remainder, p.size,
      partials + warps * stride,
      [&](int, int first) { return first < p.size ? out + first : nullptr; });
}

// How the threads of one query are arranged.
struct DirectPlan {
  int64_t queries, positions;
  int lanes_log2, team_positions;

  explicit DirectPlan(const Attention& p)
      : queries(p.calls * p.items * p.beams * p.heads * p.group),
        positions(std::max<int64_t>(int64_t{p.prompt} + p.capacity, 1)),
        lanes_log2(ceil_log2(ceil_div(p.size, kLaneColumns))) {
    // Fewer positions for each team finish sooner, while the GPU has room for the threads and they
    // bring no more to merge.
    const auto suits = [&](int each, int64_t most_threads) {
      return positions <= each || (threads_with(each) <= most_threads &&
                                   queries * threads_with(each) <= each * few_elements() / 8);
    };
    const int most_blocks = threads_with(4) <= kMaxDirectThreads ? 1 : kMaxCluster;
    team_positions = suits(1, 4 * kWarpSize)                     ? 1
                     : suits(2, most_blocks * kMaxDirectThreads) ? 2
                                                                 : 4;
  }

  int64_t threads_with(int each) const { return ceil_div(positions, each) << lanes_log2; }
  int64_t threads() const { return threads_with(team_positions); }

  // Smaller blocks spread a cluster's loads over more multiprocessors.
  int64_t splits() const {
    if (threads() <= kMaxDirectThreads) return 1;
    return std::max(ceil_div(threads(), kMaxDirectThreads),
                    std::min<int64_t>(ceil_div(2 * threads(), kMaxDirectThreads), kMaxCluster));
  }

  // A thread's set-up costs as much as two positions, and that of a block of the other kernel as
  // much as 128 threads with four.
  bool is_faster_than(const AttentionPlan& tiled) const {
    return queries * threads() * (team_positions + 2) / 6 <=
           few_elements() / 5 + 128 * tiled.blocks;
  }
};

// Returns nothing if the other kernel should run.
template <class T>
std::optional<cudaError_t> try_direct_attention(const Attention& p, const AttentionPlan& tiled,
                                                cudaStream_t stream) {
  const DirectPlan plan(p);
  const int64_t queries = plan.queries, splits = plan.splits();
  if (acts_as_sm86 || queries * plan.threads() > kMaxDirectWork || !plan.is_faster_than(tiled))
    return {};
  const bool in_warp = plan.threads() <= kWarpSize;
  const int threads = in_warp ? 128 : round_up(ceil_div(plan.threads(), splits), kWarpSize);
  const int64_t query_threads = in_warp ? ceil_pow2(plan.threads()) : splits * threads;
  const DirectShape shape{.splits = {Divisor<uint32_t>(splits)},
                          .query_threads = Divisor<uint32_t>(query_threads),
                          .group = Divisor<uint32_t>(p.group),
                          .heads = Divisor<uint32_t>(p.heads),
                          .beams = Divisor<uint32_t>(p.beams),
                          .items = Divisor<uint32_t>(p.items),
                          .queries = static_cast<uint32_t>(queries),
                          .lanes_log2 = plan.lanes_log2,
                          .scale = static_cast<float>(p.scale)};
  const auto kernel = plan.team_positions == 1   ? attend_directly<T, 1>
                      : plan.team_positions == 2 ? attend_directly<T, 2>
                                                 : attend_directly<T, 4>;
  const int64_t warp_bytes = ((kLaneColumns << plan.lanes_log2) + kPartialExtra) * sizeof(float);
  const Grid grid{ceil_div(queries * query_threads, threads), threads,
                  threads / kWarpSize * warp_bytes + shape.splits.inbox_bytes(1, p.size),
                  static_cast<int>(splits)};
  if (splits > 1 && !clusters_at_once(kernel, splits, threads, grid.shared_bytes)) return {};
  return run(kernel, grid, stream, p, shape);
}

}  // namespace jaxops::cuda
