// The transpose of gather, with the same bits on every run (see ScatterPlan).
#include "cuda/launch.h"
#include "cuda/vector.cuh"

namespace jaxops::cuda {
namespace {

constexpr int kThreads = 256;

template <class Key>
__global__ void make_keys(const RowPicks picks, Key* keys) {
  const uint64_t i = global_thread<uint64_t>();
  if (i >= picks.items * picks.m) return;
  const int64_t row = picks.row(i);
  keys[i] = row < 0 ? picks.n : row;
}

// starts[item, row] is the first sorted pick that names `row` or a later one.
template <class Key>
__global__ void find_starts(const RowPicks picks, const Key* sorted, uint32_t* starts) {
  const uint64_t i = global_thread<uint64_t>();
  if (i >= picks.items * (picks.n + 1)) return;
  const Key row = i % (picks.n + 1);
  sorted += i / (picks.n + 1) * picks.m;
  uint32_t low = 0;
  for (uint32_t high = picks.m; low < high;) {
    const uint32_t middle = (low + high) / 2;
    if (sorted[middle] < row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  starts[i] = low;
}

// A thread sums N neighbouring columns.
template <class T, int N, class Index>
struct RowSums {
  using Pack = Vector<T, N>;
  using Sum = Vector<Real<T>, N>;

  RowPicks picks;
  const Pack* updates;
  const int32_t* order;    // [items, m], or null if the picks are not sorted
  const uint32_t* starts;  // [items, n + 1]
  Sum* partials;           // [items, outer, chunks, packs]
  uint32_t chunk, chunks;
  Divisor<Index> packs, outer;

  __device__ Pack update(Index table, Index pick, Index column) const {
    return updates[(table * static_cast<Index>(picks.m) + pick) * packs.value + column];
  }

  __device__ void add_sorted(Sum& sum, Index item, Index table, Index column, uint32_t begin,
                             uint32_t end) const {
    const int32_t* picked = order + item * picks.m;
#pragma unroll 4
    for (uint32_t i = begin; i < end; ++i) add_to(sum, update(table, picked[i], column));
  }
};

// Sums each chunk of sorted picks that all name one row.
template <class T, int N, class Index>
__global__ void __launch_bounds__(kThreads)
    sum_chunks(const RowSums<T, N, Index> sums, Divisor<Index> chunks, Index size) {
  const Index i = global_thread<Index>();
  if (i >= size) return;
  const auto [row, column] = sums.packs.divide(i);
  const auto [table, chunk] = chunks.divide(row);
  const Index item = sums.outer.divide(table).quotient;
  const int64_t first = item * sums.picks.m;
  const uint32_t begin = chunk * sums.chunk, end = begin + sums.chunk;
  const int64_t named = sums.picks.row(first + sums.order[first + begin]);
  if (named < 0 || named != sums.picks.row(first + sums.order[first + end - 1])) return;
  Vector<Real<T>, N> sum{};
  sums.add_sorted(sum, item, table, column, begin, end);
  sums.partials[i] = sum;
}

template <class T, int N, class Index>
__global__ void __launch_bounds__(kThreads)
    sum_rows(const RowSums<T, N, Index> sums, Divisor<Index> n, Index size, Vector<T, N>* out) {
  const Index i = global_thread<Index>();
  if (i >= size) return;
  const auto [out_row, column] = sums.packs.divide(i);
  const auto [table, row] = n.divide(out_row);
  const Index item = sums.outer.divide(table).quotient;
  Vector<Real<T>, N> sum{};
  if (sums.order) {
    const uint32_t* starts = sums.starts + row + item * (sums.picks.n + 1);
    uint32_t begin = starts[0];
    const uint32_t end = starts[1];
    if (sums.chunks && end - begin >= 2 * sums.chunk) {
      const uint32_t first = (begin + sums.chunk - 1) / sums.chunk, last = end / sums.chunk;
      sums.add_sorted(sum, item, table, column, begin, first * sums.chunk);
#pragma unroll 4
      for (uint32_t chunk = first; chunk < last; ++chunk) {
        add_to(sum, sums.partials[(table * sums.chunks + chunk) * sums.packs.value + column]);
      }
      begin = last * sums.chunk;
    }
    sums.add_sorted(sum, item, table, column, begin, end);
  } else {
    uint32_t matches = 0;
#pragma unroll 4
    for (int pick = 0; pick < sums.picks.m; ++pick) {
      matches |= uint32_t{sums.picks.row(item * sums.picks.m + pick) == row} << pick;
    }
    for (; matches; matches &= matches - 1)
      add_to(sum, sums.update(table, __ffs(matches) - 1, column));
  }
  out[i] = narrow_all<T>(sum.element);
}

struct SortedPicks {
  int32_t* order;
  uint32_t* starts;
};

template <class Key>
cudaError_t sort_picks(const RowPicks& picks, const ScatterPlan& plan, SortedPicks sorted,
                       Carver carver, cudaStream_t stream) {
  Key* keys = carver.take<Key>(picks.items * plan.keys_bytes);
  Key* sorted_keys = carver.take<Key>(picks.items * plan.keys_bytes);
  JAXOPS_TRY(
      run(make_keys<Key>, Grid::covering(picks.items * picks.m, kThreads), stream, picks, keys));
  const TopK sort{keys,    sorted_keys, sorted.order,          picks.items, picks.m,
                  picks.m, sizeof(Key), NumberKind::kUnsigned, false};
  JAXOPS_TRY(launch(sort, {carver.next, picks.items * plan.sort_bytes}, stream));
  return run(find_starts<Key>, Grid::covering(picks.items * (picks.n + 1), kThreads), stream, picks,
             sorted_keys, sorted.starts);
}

template <class T, int N>
cudaError_t sum_picks(const ScatterAdd& p, const ScatterPlan& plan, SortedPicks sorted,
                      void* partials, cudaStream_t stream) {
  const RowPicks& picks = p.picks;
  const int64_t packs = p.row_size / N, columns = picks.items * picks.outer * packs;
  return visit_index(columns * std::max(picks.n, picks.m), [&]<class Index>(Index) {
    const RowSums<T, N, Index> sums{picks,
                                    static_cast<const Vector<T, N>*>(p.updates),
                                    sorted.order,
                                    sorted.starts,
                                    static_cast<Vector<Real<T>, N>*>(partials),
                                    static_cast<uint32_t>(plan.chunk),
                                    static_cast<uint32_t>(plan.chunks),
                                    Divisor<Index>(packs),
                                    Divisor<Index>(picks.outer)};
    JAXOPS_TRY(run(sum_chunks<T, N, Index>, Grid::covering(columns * plan.chunks, kThreads), stream,
                   sums, Divisor<Index>(plan.chunks), columns * plan.chunks));
    return run(sum_rows<T, N, Index>, Grid::covering(columns * picks.n, kThreads), stream, sums,
               Divisor<Index>(picks.n), columns * picks.n, static_cast<Vector<T, N>*>(p.table));
  });
}

}  // namespace

cudaError_t launch(const ScatterAdd& p, Workspace workspace, cudaStream_t stream) {
  const RowPicks& picks = p.picks;
  if (picks.items * picks.outer * picks.n * p.row_size == 0) return cudaSuccess;
  const ScatterPlan plan(picks.outer, picks.n, picks.m, p.row_size, byte_width(p.type));
  if (picks.m > INT32_MAX || workspace.bytes < picks.items * plan.item_bytes()) {
    return cudaErrorInvalidValue;
  }
  Carver carver{workspace.data};
  void* partials = carver.take<char>(picks.items * plan.partials_bytes);
  SortedPicks sorted{};
  if (plan.sorts) {
    sorted = {carver.take<int32_t>(picks.items * plan.order_bytes),
              carver.take<uint32_t>(picks.items * plan.starts_bytes)};
    JAXOPS_TRY(visit_width(plan.key_bytes, [&]<class Key>(Key) {
      return sort_picks<Key>(picks, plan, sorted, carver, stream);
    }));
  }
  return visit_float(p.type, [&]<class T>(T) {
    constexpr int kPack = Vector<T>::kSize;
    return p.row_size % kPack == 0 ? sum_picks<T, kPack>(p, plan, sorted, partials, stream)
                                   : sum_picks<T, 1>(p, plan, sorted, partials, stream);
  });
}

}  // namespace jaxops::cuda
