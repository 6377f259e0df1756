// Softmax an element at a time, for rows that do not suit vectors.
//
// Along an inner axis, neighbouring threads take neighbouring rows, and each keeps its elements in
// shared memory. Short rows are `kPacked`: the block copies a run of whole rows in and out with
// aligned vectors, and works on them in between.
#pragma once

#include "cuda/softmax_team.cuh"

namespace jaxops::cuda {

constexpr int kStridedThreads = 256;

template <class T, bool kLinear, bool kPacked>
__global__ void __launch_bounds__(kStridedThreads, 4)
    softmax_strided(const __grid_constant__ Softmax p, const __grid_constant__ TeamShape shape) {
  using Float = Real<T>;
  using BlockTeam = Team<kPacked ? kWarpSize : kStridedThreads>;
  if (shape.exchange == Exchange::kCluster) cluster_arrive();
  const BlockTeam team(shape);
  const bool exists = team.row < p.rows();
  const SoftmaxRowInfo<Float> row = p.row<Float, kPacked>(exists ? team.row : 0);
  const SoftmaxBlanks<Float> blanks(p.mode, row.scale);
  const int32_t stride = team.lanes(), begin = team.part * shape.part_size + team.lane;
  const int32_t end = exists ? smaller<int64_t>(int64_t{team.part + 1} * shape.part_size, p.n) : 0;
  const int32_t read_end = smaller(end, row.length);
  const int64_t inner = p.inner.value;

  const uint32_t block_rows = blockDim.x >> shape.lanes_log2;
  const uint32_t capacity = kPacked
                                ? block_rows * shape.part_size
                                : ((shape.part_size + stride - 1) >> shape.lanes_log2) * blockDim.x;
  T* xs = reinterpret_cast<T*>(dynamic_shared_memory());
  T* ys = xs + (kLinear ? capacity : 0);
  const uint32_t first_slot =
      kPacked ? (threadIdx.x >> shape.lanes_log2) * shape.part_size + team.lane : threadIdx.x;
  const uint32_t slot_stride = kPacked ? stride : blockDim.x;
  const auto each_element = [&](int32_t until, auto visit) {
    uint32_t slot = first_slot;
#pragma unroll 4
    for (int32_t j = begin; j < until; j += stride, slot += slot_stride) visit(j, slot);
  };

  const T *x = static_cast<const T*>(p.x), *y = static_cast<const T*>(p.y);
  // Where it can, the block moves its slots in and out as vectors. A thread's vectors are then all
  // in the same columns.
  constexpr int N = Vector<T>::kSize;
  const uint32_t columns = 1u << shape.columns_log2;
  const bool in_vectors =
      kPacked || (block_rows == columns && inner % N == 0 && p.type == p.out_type);
  int64_t block_first = int64_t{blockIdx.x} * capacity;
  int32_t block_size = smaller<int64_t>(capacity, p.outer * p.n - block_first);
  if (!kPacked) {
    const int64_t first_row = team.row - team.column() + (threadIdx.x * N & (columns - 1)),
                  first_j = begin - team.lane;
    block_first = p.first_of_row(first_row) + first_j * inner;
    block_size =
        first_row < p.rows() ? smaller<int64_t>(shape.part_size, p.n - first_j) * columns : 0;
  }
  const auto place = [&](int32_t slot) {
    return block_first + (kPacked ? slot : (slot >> shape.columns_log2) * inner);
  };
  if (in_vectors) {
    for (int32_t i = threadIdx.x * N; i < block_size; i += blockDim.x * N) {
      start_copy(xs + i, x + place(i), smaller(block_size - i, N) * sizeof(T));
      if (kLinear) start_copy(ys + i, y + place(i), smaller(block_size - i, N) * sizeof(T));
    }
    finish_copies();
    __syncthreads();
  } else {
    constexpr int kBatch = 8;
    for (int32_t j = begin, slot = first_slot; j < read_end;
         j += kBatch * stride, slot += kBatch * slot_stride) {
      T a[kBatch], b[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (j + i * stride >= read_end) continue;
        a[i] = x[row.first + (j + i * stride) * inner];
        if (kLinear) b[i] = y[row.first + (j + i * stride) * inner];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (j + i * stride >= read_end) continue;
        xs[slot + i * slot_stride] = a[i];
        if (kLinear) ys[slot + i * slot_stride] = b[i];
      }
    }
  }

  if (row.where) {
    each_element(read_end, [&](int32_t j, uint32_t slot) {
      if (row.where[j * p.where.step]) return;
      xs[slot] = narrow<T>(blanks.x);
      if (kLinear) ys[slot] = narrow<T>(blanks.y);
    });
  }
  RowReduction<Float, kLinear, BlockTeam> reduction(team, p.mode, row.scale);
  const auto for_each = [&](auto visit) {
    each_element(read_end,
                 [&](int32_t, uint32_t slot) { visit(widen(xs[slot]), widen(ys[slot])); });
  };
  if (!kLinear) for_each([&](Float value, Float) { reduction.observe(value); });
  if (!reduction.finish(for_each, p.rows())) return;

  visit_softmax_out<T>(p.out_type, [&]<class Out>(Out) {
    Out* out = static_cast<Out*>(p.out);
    // A result of the input's width replaces it.
    Out* staged = reinterpret_cast<Out*>(sizeof(Out) == sizeof(T) ? xs : ys + capacity);
    reduction.with_result([&](auto result) {
      if (in_vectors && !row.where && read_end == end) {
        each_element(end, [&](int32_t, uint32_t slot) {
          staged[slot] = narrow<Out>(result(widen(xs[slot]), widen(ys[slot])));
        });
        return;
      }
      uint32_t slot = first_slot;
#pragma unroll 1
      for (int32_t j = begin; j < end; j += stride, slot += slot_stride) {
        const bool kept = j < read_end && (!row.where || row.where[j * p.where.step]);
        const Out value = narrow<Out>(kept ? result(widen(xs[slot]), widen(ys[slot])) : blanks.out);
        if (in_vectors) {
          staged[slot] = value;
        } else {
          out[row.first + j * inner] = value;
        }
      }
    });
    if (!in_vectors) return;
    __syncthreads();
    constexpr int kOut = Vector<Out>::kSize;
    for (int32_t i = threadIdx.x * kOut; i < block_size; i += blockDim.x * kOut) {
      store_up_to(out + place(i), *reinterpret_cast<const Vector<Out>*>(staged + i),
                  block_size - i);
    }
  });
}

}  // namespace jaxops::cuda
