// Attention over so few keys that its time is all latency and set-up. A block takes one query, and
// reads all its keys and values at once. A team of lanes takes a few positions, and each lane a few
// columns of them.
#pragma once

#include "cuda/attention_partial.cuh"
#include "cuda/attention_plan.h"

namespace jaxops::cuda {

constexpr int kMaxDirectThreads = 512, kTeamPositions = 4, kLaneColumns = 8;

struct DirectShape {
  Divisor<uint32_t> group, heads, beams, items;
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

template <class T>
__global__ void __launch_bounds__(kMaxDirectThreads, sizeof(T) == 2 ? 2 : 1)
    attend_directly(const __grid_constant__ Attention p,
                    const __grid_constant__ DirectShape shape) {
  const auto [of_head, member] = shape.group.divide(blockIdx.x);
  const auto [of_beam, head] = shape.heads.divide(of_head);
  const auto [item, beam] = shape.beams.divide(of_beam);
  const int lanes = 1 << shape.lanes_log2, column = (threadIdx.x & (lanes - 1)) * kLaneColumns,
            left = p.size - column;
  const auto position = [&](int i) -> int {
    return (i * blockDim.x + threadIdx.x) >> shape.lanes_log2;
  };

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
  bool seen[kTeamPositions];
#pragma unroll
  for (int i = 0; i < kTeamPositions; ++i) {
    const int t = position(i) - p.prompt;
    seen[i] = at.valid && (t < 0 ? mask_or_slot[i] : t < at.length);
    const int64_t row =
        column + (t < 0 ? at.prompt + position(i) * p.size
                        : p.cache_row(at, t, smaller<uint32_t>(mask_or_slot[i], p.beams - 1)));
    const T* key = static_cast<const T*>(t < 0 ? p.prompt_keys : p.keys) + row;
    const T* value = static_cast<const T*>(t < 0 ? p.prompt_values : p.values) + row;
    if (t == fresh) key = given + p.group * p.size, value = key + p.size;
    keys[i].load(key, seen[i] ? left : 0);
    values[i].load(value, seen[i] ? left : 0);
  }

  float max = -kInfinity<float>;
#pragma unroll
  for (int i = 0; i < kTeamPositions; ++i) {
    float product = 0;
#pragma unroll
    for (int e = 0; e < kLaneColumns; ++e) product = fmaf(query[e], keys[i][e], product);
    product = sum_lanes(product, lanes);
    scores[i] = seen[i] ? fmaf(product, shape.scale, scores[i]) : -kInfinity<float>;
    max = fmaxf(max, scores[i]);
  }
  max = highest_of_lanes(max);
  float total = 0;
  Vector<float, kLaneColumns> sums{};
#pragma unroll
  for (int i = 0; i < kTeamPositions; ++i) {
    const float weight = fast_exp(scores[i] - (max == -kInfinity<float> ? 0 : max));
    total += weight;
#pragma unroll
    for (int e = 0; e < kLaneColumns; ++e) sums.element[e] += weight * values[i][e];
    // No block reads the fresh position from the cache.
    if (seen[i] && position(i) - p.prompt == fresh && member == 0) {
      const int64_t row = p.cache_row(at, fresh, beam) + column;
      keys[i].store(static_cast<T*>(p.keys) + row, left);
      values[i].store(static_cast<T*>(p.values) + row, left);
    }
  }
#pragma unroll 1
  for (int distance = lanes; distance < kWarpSize; distance *= 2) {
    total += __shfl_xor_sync(kAllLanes, total, distance);
#pragma unroll
    for (float& sum : sums.element) sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }

  const int size = lanes * kLaneColumns, stride = size + kPartialExtra;
  float* partials = reinterpret_cast<float*>(dynamic_shared_memory());
  float* own = partials + threadIdx.x / kWarpSize * stride;
  if (lane_id() < lanes) store_aligned(own + column, sums);
  if (lane_id() == 0) own[size] = max, own[size + 1] = total;
  __syncthreads();
#pragma unroll 1
  for (int first = 4 * threadIdx.x; first < p.size; first += 4 * blockDim.x) {
    Partial all = Partial::merged(partials, size, first, blockDim.x / kWarpSize, stride);
    if (!at.valid) all.total = NAN;
    all.finish(static_cast<T*>(p.out) + p.out_row(item, beam, head, member) + first);
  }
}

inline int direct_lanes_log2(const Attention& p) {
  return ceil_log2(ceil_div(p.size, kLaneColumns));
}

inline int64_t direct_threads(const Attention& p) {
  const int64_t teams =
      std::max<int64_t>(ceil_div(int64_t{p.prompt} + p.capacity, kTeamPositions), 1);
  return round_up(teams << direct_lanes_log2(p), kWarpSize);
}

inline int64_t direct_blocks(const Attention& p) {
  return p.calls * p.items * p.beams * p.heads * p.group;
}

// The set-up of one of the other kernel's blocks costs as much as about 128 threads of this one.
inline bool suits_direct_attention(const Attention& p, const AttentionPlan& plan) {
  return !acts_as_sm86 && direct_threads(p) <= kMaxDirectThreads &&
         direct_blocks(p) * direct_threads(p) <= few_elements() / 4 + 128 * plan.blocks;
}

template <class T>
cudaError_t launch_direct_attention(const Attention& p, cudaStream_t stream) {
  const DirectShape shape{Divisor<uint32_t>(p.group), Divisor<uint32_t>(p.heads),
                          Divisor<uint32_t>(p.beams), Divisor<uint32_t>(p.items),
                          direct_lanes_log2(p),       static_cast<float>(p.scale)};
  const int threads = direct_threads(p);
  const int64_t warp_bytes = ((kLaneColumns << shape.lanes_log2) + kPartialExtra) * sizeof(float);
  return run(attend_directly<T>, {direct_blocks(p), threads, threads / kWarpSize * warp_bytes},
             stream, p, shape);
}

}  // namespace jaxops::cuda
