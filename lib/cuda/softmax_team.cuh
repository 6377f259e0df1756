// What the softmax kernels share: a thread's view of its row's reduction, and how the blocks that
// split a row exchange their parts of it.
#pragma once

#include "core/softmax.h"
#include "cuda/cluster.cuh"
#include "cuda/math.cuh"
#include "cuda/vector.cuh"

namespace jaxops::cuda {

constexpr int kMaxColumns = 32;

enum class Exchange { kNone, kCluster, kWriteParts, kMergeParts, kReadParts };

// Threads are numbered [row group, lane, column]: `columns` rows side by side, each with `lanes`.
// A team larger than a warp is the whole block.
struct TeamShape {
  int columns_log2, lanes_log2;
  Divisor<uint32_t> parts{1};
  uint32_t part_size;  // in the kernel's own units
  Exchange exchange;
  void* partials;  // [rows, stored_parts]
  uint32_t stored_parts, read_parts;
  Divisor<uint32_t> groups;  // of the rows that share a block
};

// The most that may share a row. Code for more is compiled out.
enum class Sharing { kThread, kBlock, kBlocks };

// `kMaxWarpColumns` bounds a block's warps times its columns.
template <int kMaxWarpColumns, Sharing kSharing = Sharing::kBlocks>
struct Team {
  static constexpr bool kMaySplit = kSharing == Sharing::kBlocks;
  static constexpr bool kHasColumns = kMaxWarpColumns > kWarpSize;

  const TeamShape& shape;
  uint32_t part, lane;
  int64_t row;  // may be past the last

  __device__ explicit Team(const TeamShape& shape) : shape(shape) {
    if constexpr (kSharing == Sharing::kThread) {
      part = lane = 0, row = global_thread<int64_t>();
      return;
    }
    const auto block = kMaySplit ? group_and_part() : Quotient{blockIdx.x, 0u};
    const int team_log2 = shape.columns_log2 + shape.lanes_log2;
    part = block.remainder;
    lane = threadIdx.x >> shape.columns_log2 & (lanes() - 1);
    row = int64_t{block.quotient} * (blockDim.x >> shape.lanes_log2) +
          (threadIdx.x >> team_log2 << shape.columns_log2) + column();
  }

  __device__ Quotient<uint32_t> group_and_part() const {
    // A second reading goes backwards, so it starts with what the cache still has.
    const uint32_t block =
        shape.exchange == Exchange::kReadParts ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    if (!kHasColumns || shape.exchange == Exchange::kCluster) return shape.parts.divide(block);
    // Consecutive blocks read neighbouring memory.
    const auto [part, group] = shape.groups.divide(block);
    return {group, part};
  }

  __device__ Exchange exchange() const { return kMaySplit ? shape.exchange : Exchange::kNone; }
  __device__ int lanes_log2() const { return kSharing == Sharing::kThread ? 0 : shape.lanes_log2; }
  __device__ uint32_t lanes() const { return 1u << lanes_log2(); }
  __device__ uint32_t column() const {
    return kHasColumns ? threadIdx.x & ((1u << shape.columns_log2) - 1) : 0;
  }

  // Every thread of the block must call it, and not twice in a row with the same `kSlot`.
  template <int kSlot, class Float, class Combine>
  __device__ __forceinline__ Float reduce(Float value, Combine combine) const {
    if (kSharing == Sharing::kThread) return value;
    __shared__ Float of_warps[kMaxWarpColumns];
    const uint32_t columns = kHasColumns ? 1u << shape.columns_log2 : 1,
                   size = columns << shape.lanes_log2;
    const auto in_warp = [&](Float mine, uint32_t width) {
#pragma unroll
      for (uint32_t distance = 1; distance < kWarpSize; distance *= 2) {
        if (distance >= columns && distance < width)
          mine = combine(mine, __shfl_xor_sync(kAllLanes, mine, distance));
      }
      return mine;
    };
    value = in_warp(value, smaller<uint32_t>(size, kWarpSize));
    if (size <= kWarpSize) return value;
    const uint32_t count = size / kWarpSize * columns;
    if (lane_id() < columns) of_warps[threadIdx.x / kWarpSize * columns + lane_id()] = value;
    __syncthreads();
    value = of_warps[lane_id() & (count - 1)];
    for (uint32_t i = lane_id() + kWarpSize; i < count; i += kWarpSize)
      value = combine(value, of_warps[i]);
    return in_warp(value, smaller<uint32_t>(count, kWarpSize));
  }
};

// Sets `parts[part]`, in shared memory, in each of a cluster's `blocks`. Every thread calls it, as
// one of `lanes` with the same `parts`, and must have called cluster_arrive once on entry.
template <class T>
__device__ __forceinline__ void share_with_cluster(T* parts, uint32_t part, uint32_t blocks,
                                                   uint32_t lane, uint32_t lanes, const T& value) {
  // This wait shows that every block has started.
  cluster_wait();
  for (uint32_t block = lane; block < blocks; block += lanes) in_block(parts, block)[part] = value;
  cluster_arrive(__any_sync(kAllLanes, lane < blocks));
  cluster_wait();
}

// One thread's share of a row's passes. `for_each(visit)` calls visit(x, y) on its elements.
template <class Float, bool kLinear, class Team>
class RowReduction {
  using Math = ThreadMath<Float>;
  using Part = ExpSum<Float>;

 public:
  __device__ RowReduction(const Team& team, SoftmaxMode mode, Float scale)
      : team_(team), mode_(mode), forward_(scale), linear_{scale} {}

  __device__ __forceinline__ void observe(Float x) {
    if (!kLinear) max_ = std::fmax(max_, forward_.with_sign(x));
  }

  template <class T>
  __device__ __forceinline__ void observe(const Vector<T>& vector) {
    if constexpr (sizeof(T) == 2 && !kLinear) {
      const uint32_t flip = forward_.sign < 0 ? 0x80008000u : 0;
      const auto [a, b, c, d] = bit_cast<Bytes16>(vector).word;
      const uint32_t pair =
          max_pairs<T>(max_pairs<T>(a ^ flip, b ^ flip), max_pairs<T>(c ^ flip, d ^ flip));
      for (const T half : bit_cast<Vector<T, 2>>(pair).element) max_ = std::fmax(max_, widen(half));
    } else {
#pragma unroll
      for (const T element : vector.element) observe(widen(element));
    }
  }

  // Call it after observing every element. Returns false if a later launch writes the results.
  template <class ForEach>
  __device__ __forceinline__ bool finish(ForEach for_each, int64_t rows) {
    const TeamShape& shape = team_.shape;
    Part total{max_, 0};
    if (team_.exchange() <= Exchange::kWriteParts) {
      if (!kLinear) forward_.set_max(total.max = team_.template reduce<0>(max_, highest));
      for_each([&](Float x, Float y) {
        total.sum += kLinear ? linear_.term(x, y, mode_) : forward_.term(x);
      });
      total.sum = team_.template reduce<1>(total.sum, add);
    }
    if (team_.exchange() == Exchange::kCluster) {
      __shared__ Part parts[Team::kHasColumns ? kMaxColumns : 1][kMaxCluster + 1];
      Part* mine = parts[team_.column()];
      share_with_cluster(mine, team_.part, shape.parts.value, team_.lane, team_.lanes(), total);
      // A warp that is all on one row shares the work.
      constexpr int kLanes = Team::kHasColumns ? 1 : kWarpSize;
      const auto reduce = [](Float value, auto combine) {
        return reduce_lanes(value, kLanes, combine);
      };
      total = merge(mine, shape.parts.value, lane_id() % kLanes, kLanes, reduce, reduce);
    } else if (team_.exchange() != Exchange::kNone) {
      Part* parts =
          static_cast<Part*>(shape.partials) + smaller(team_.row, rows - 1) * shape.stored_parts;
      if (team_.exchange() != Exchange::kWriteParts) {
        total = merge(
            parts, shape.read_parts, team_.lane, team_.lanes(),
            [&](Float value, auto combine) { return team_.template reduce<0>(value, combine); },
            [&](Float value, auto combine) { return team_.template reduce<1>(value, combine); });
      }
      if (team_.exchange() != Exchange::kReadParts) {
        if (team_.lane == 0 && team_.row < rows) parts[team_.part] = total;
        return false;
      }
    }
    linear_.sum = total.sum;
    if (!kLinear) forward_.set_sum(total.sum, mode_ == SoftmaxMode::kLogSoftmax);
    return true;
  }

  // Calls `write(result)`, where result(x, y) has the mode's branch compiled out.
  template <class Write>
  __device__ __forceinline__ void with_result(Write write) const {
    if constexpr (kLinear) {
      if (mode_ == SoftmaxMode::kTangent)
        return write([&](Float x, Float y) { return linear_.result(x, y, SoftmaxMode::kTangent); });
      write([&](Float x, Float y) { return linear_.result(x, y, mode_); });
    } else {
      if (mode_ == SoftmaxMode::kSoftmax)
        return write([&](Float x, Float) { return forward_.result(x, false); });
      write([&](Float x, Float) { return forward_.result(x, true); });
    }
  }

 private:
  struct Highest {
    __device__ Float operator()(Float a, Float b) const { return std::fmax(a, b); }
  } highest;

  struct Add {
    __device__ Float operator()(Float a, Float b) const { return a + b; }
  } add;

  template <class ReduceMax, class ReduceSum>
  __device__ __forceinline__ Part merge(const Part* parts, uint32_t count, uint32_t first,
                                        uint32_t stride, ReduceMax reduce_max,
                                        ReduceSum reduce_sum) {
    Part total{-kInfinity<Float>, 0};
    if (!kLinear) {
#pragma unroll 1
      for (uint32_t i = first; i < count; i += stride)
        total.max = std::fmax(total.max, parts[i].max);
      forward_.set_max(total.max = reduce_max(total.max, highest));
    }
#pragma unroll 1
    for (uint32_t i = first; i < count; i += stride) {
      total.sum += kLinear ? parts[i].sum : forward_.rescaled(parts[i].max, parts[i].sum);
    }
    total.sum = reduce_sum(total.sum, add);
    return total;
  }

  const Team& team_;
  const SoftmaxMode mode_;
  SoftmaxForward<Math> forward_;
  SoftmaxLinear<Math> linear_;
  Float max_ = -kInfinity<Float>;
};

}  // namespace jaxops::cuda
