// Softmax of short unaligned rows. The block copies a run of whole rows in and out of shared memory
// with aligned vectors, and works on them an element at a time in between.
#pragma once

#include "cuda/softmax_team.cuh"

namespace jaxops::cuda {

constexpr int kPackedThreads = 256;

template <class T, bool kLinear>
__global__ void __launch_bounds__(kPackedThreads, 4)
    softmax_packed(const __grid_constant__ Softmax p, const __grid_constant__ TeamShape shape) {
  using Float = Real<T>;
  using BlockTeam = Team<kWarpSize, Sharing::kBlock>;
  constexpr int N = Vector<T>::kSize;
  const uint32_t capacity = (kPackedThreads >> shape.lanes_log2) * shape.part_size;
  const int64_t block_first = int64_t{blockIdx.x} * capacity;
  const int32_t block_size = smaller<int64_t>(capacity, p.outer * p.n - block_first);
  T* xs = reinterpret_cast<T*>(dynamic_shared_memory());
  T* ys = xs + (kLinear ? capacity : 0);
  const T *x = static_cast<const T*>(p.x) + block_first,
          *y = static_cast<const T*>(p.y) + block_first;
  const int32_t whole_size = block_size / N * N;
  for (int32_t i = threadIdx.x * N; i < whole_size; i += kPackedThreads * N) {
    start_copy(xs + i, x + i);
    if (kLinear) start_copy(ys + i, y + i);
  }
  if (const int32_t i = whole_size + threadIdx.x; i < block_size) {
    xs[i] = x[i];
    if (kLinear) ys[i] = y[i];
  }

  const BlockTeam team(shape);
  const bool exists = team.row < p.outer;
  const SoftmaxRowInfo<Float> row = p.row<Float, true>(exists ? team.row : 0);
  const SoftmaxBlanks<Float> blanks(p.mode, row.scale);
  const int32_t end = exists ? shape.part_size : 0, read_end = smaller(end, row.length);
  const uint32_t first_slot = (threadIdx.x >> shape.lanes_log2) * shape.part_size;
  const auto each_element = [&](int32_t until, auto visit) {
#pragma unroll 4
    for (int32_t j = team.lane; j < until; j += team.lanes()) visit(j, first_slot + j);
  };
  finish_copies();
  __syncthreads();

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
  reduction.finish(for_each, p.outer);

  visit_softmax_out<T>(p.out_type, [&]<class Out>(Out) {
    // A result of the input's width replaces it.
    Out* staged = reinterpret_cast<Out*>(sizeof(Out) == sizeof(T) ? xs : ys + capacity);
    reduction.with_result([&](auto result) {
      each_element(read_end, [&](int32_t, uint32_t slot) {
        staged[slot] = narrow<Out>(result(widen(xs[slot]), widen(ys[slot])));
      });
    });
    if (row.where || p.length.data) {
#pragma unroll 1
      for (int32_t j = team.lane; j < end; j += team.lanes()) {
        if (j >= read_end || (row.where && !row.where[j * p.where.step]))
          staged[first_slot + j] = narrow<Out>(blanks.out);
      }
    }
    __syncthreads();
    constexpr int kOut = Vector<Out>::kSize;
    for (int32_t i = threadIdx.x * kOut; i < block_size; i += kPackedThreads * kOut) {
      store_in_row(static_cast<Out*>(p.out) + block_first, i, block_size,
                   *reinterpret_cast<const Vector<Out>*>(staged + i));
    }
  });
}

}  // namespace jaxops::cuda
