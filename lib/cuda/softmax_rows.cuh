// Softmax along the last axis. Threads take the aligned vectors that overlap their row, whatever
// its own alignment, and keep them in shared memory between the passes.
#pragma once

#include "cuda/softmax_team.cuh"

namespace jaxops::cuda {

constexpr int kMaxRowThreads = 512;

template <int N>
__device__ __forceinline__ uint32_t elements_where(const bool* where, int64_t step, int32_t first,
                                                   uint32_t within) {
  if (step == 0) return *where ? within : 0;
  uint32_t kept = 0;
  if (N >= 4 && within == (1u << N) - 1 && misalignment(where + first) % 4 == 0) {
#pragma unroll
    for (int word = 0; word < N / 4; ++word) {
      // The product gathers the low bit of each byte.
      kept |= (reinterpret_cast<const uint32_t*>(where + first)[word] * 0x01020408u >> 24 & 15)
              << 4 * word;
    }
    return kept;
  }
#pragma unroll
  for (int e = 0; e < N; ++e) kept |= uint32_t{(within >> e & 1) && where[first + e]} << e;
  return kept;
}

template <class T, int N>
__device__ __forceinline__ void blank_elements(T (&elements)[N], uint32_t kept, T blank) {
#pragma unroll
  for (int e = 0; e < N; ++e) elements[e] = kept >> e & 1 ? elements[e] : blank;
}

// Shared memory for each vector that a thread holds.
constexpr int softmax_row_bytes(bool linear, bool masked) {
  return (1 + linear) * kVectorBytes + masked;
}

template <class T, bool kLinear>
__global__ void __launch_bounds__(kMaxRowThreads, 2)
    softmax_rows(const __grid_constant__ Softmax p, const __grid_constant__ TeamShape shape) {
  using Float = Real<T>;
  constexpr int N = Vector<T>::kSize;
  if (shape.exchange == Exchange::kCluster) cluster_arrive();
  const Team<kWarpSize> team(shape);
  const bool exists = team.row < p.outer;
  const SoftmaxRowInfo<Float> row = p.row<Float, true>(exists ? team.row : 0);
  const SoftmaxBlanks<Float> blanks(p.mode, row.scale);

  // Positions count from the row's start, so the first vector's may be negative.
  const int32_t skew = row.first % N, stride = team.lanes() * N;
  const int32_t part_begin = team.part * shape.part_size * N - skew;
  const int32_t begin = part_begin + team.lane * N;
  const int32_t end =
      exists ? smaller<int64_t>(int64_t{part_begin} + shape.part_size * N, p.n) : begin;
  const int32_t read_end = smaller(end, row.length);
  const uint32_t slots = (shape.part_size + team.lanes() - 1) >> shape.lanes_log2;
  Vector<T>* xs = reinterpret_cast<Vector<T>*>(dynamic_shared_memory());
  Vector<T>* ys = xs + (kLinear ? slots * blockDim.x : 0);
  uint8_t* masks = reinterpret_cast<uint8_t*>(ys + slots * blockDim.x);
  const auto each_vector = [&](int32_t until, auto visit) {
    uint32_t slot = threadIdx.x;
#pragma unroll 1
    for (int32_t first = begin; first < until; first += stride, slot += blockDim.x)
      visit(first, slot);
  };
  const auto first_from = [&](int32_t position) {
    return begin + (larger(position - begin + stride - 1, 0) & -stride);
  };
  const auto slot_of = [&](int32_t first) {
    return threadIdx.x +
           (static_cast<uint32_t>(first - begin) / N >> shape.lanes_log2) * blockDim.x;
  };

  const T *x = static_cast<const T*>(p.x) + row.first, *y = static_cast<const T*>(p.y) + row.first;
  // The array may end in part of a vector, which is copied an element at a time.
  const int32_t whole_end = p.n - (team.row == p.outer - 1 ? (skew + p.n) % N : 0);
  each_vector(smaller(read_end, whole_end), [&](int32_t first, uint32_t slot) {
    start_copy(xs + slot, x + first);
    if (kLinear) start_copy(ys + slot, y + first);
  });
  if (whole_end < read_end && first_from(whole_end) == whole_end) {
#pragma unroll 1
    for (int e = 0; whole_end + e < read_end; ++e) {
      xs[slot_of(whole_end)].element[e] = x[whole_end + e];
      if (kLinear) ys[slot_of(whole_end)].element[e] = y[whole_end + e];
    }
  }
  if (row.where) {
    each_vector(read_end, [&](int32_t first, uint32_t slot) {
      masks[slot] =
          elements_where<N>(row.where, p.where.step, first, elements_within<N>(first, row.length));
    });
  }
  // Most vectors are whole and unmasked. The others have a loop of their own, so that rows that
  // share a warp reach their ends together.
  const int32_t plain_end = row.where ? begin : smaller(read_end, row.length - N + 1);
  const bool has_edges = row.where || (skew | row.length) % N;
  const auto each_edge = [&](auto visit) {
    if (!has_edges) return;
    const int32_t after_plain = first_from(plain_end);
#pragma unroll 1
    for (int32_t first = begin < 0 ? begin : after_plain; first < read_end;
         first = larger(first + stride, after_plain))
      visit(first, slot_of(first));
  };
  const auto kept_at = [&](int32_t first, uint32_t slot) -> uint32_t {
    return row.where ? masks[slot] : elements_within<N>(first, row.length);
  };
  finish_copies();

  RowReduction<Float, kLinear, Team<kWarpSize>> reduction(team, p.mode, row.scale);
  each_edge([&](int32_t first, uint32_t slot) {
    const uint32_t kept = kept_at(first, slot);
    Vector<T> vector = xs[slot];
    blank_elements(vector.element, kept, narrow<T>(blanks.x));
    xs[slot] = vector;
    if (kLinear) {
      vector = ys[slot];
      blank_elements(vector.element, kept, narrow<T>(blanks.y));
      ys[slot] = vector;
    }
  });
  if (!kLinear)
    each_vector(read_end,
                [&](int32_t, uint32_t slot) { reduction.observe(load_shared(xs + slot)); });
  const auto for_each = [&](auto visit) {
    each_vector(read_end, [&](int32_t, uint32_t slot) {
      const Vector<T> a = load_shared(xs + slot), b = load_shared(ys + slot);
#pragma unroll
      for (int e = 0; e < N; ++e) visit(widen(a.element[e]), widen(b.element[e]));
    });
  };
  if (!reduction.finish(for_each, p.outer)) return;

  const auto write = [&]<class Out>(Out, auto result) {
    Out* out = static_cast<Out*>(p.out) + row.first;
    Float values[N];
    const auto solve = [&](uint32_t slot) {
      const Vector<T> a = load_shared(xs + slot), b = load_shared(ys + slot);
#pragma unroll
      for (int e = 0; e < N; ++e) values[e] = result(widen(a.element[e]), widen(b.element[e]));
    };
    each_vector(plain_end, [&](int32_t first, uint32_t slot) {
      solve(slot);
      if (first >= 0) store_aligned(out + first, narrow_all<Out>(values));
    });
    each_edge([&](int32_t first, uint32_t slot) {
      solve(slot);
      blank_elements(values, kept_at(first, slot), blanks.out);
      store_in_row(out, first, p.n, narrow_all<Out>(values));
    });
    if (read_end == end) return;
    blank_elements(values, 0, blanks.out);
#pragma unroll 1
    for (int32_t first = first_from(read_end); first < end; first += stride)
      store_in_row(out, first, p.n, narrow_all<Out>(values));
  };
  visit_softmax_out<T>(p.out_type, [&](auto out) {
    reduction.with_result([&](auto result) { write(out, result); });
  });
}

}  // namespace jaxops::cuda
