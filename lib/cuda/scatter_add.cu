// The transpose of gather, with the same bits on every run (see ScatterPlan).
#include "cuda/launch.h"
#include "cuda/scatter_by_owners.cuh"
#include "cuda/scatter_fixed_point.cuh"
#include "cuda/sort_picks.cuh"
#include "cuda/vector.cuh"

namespace jaxops::cuda {
namespace {

constexpr int kThreads = 256;

// A thread's place among the lanes that share its sum.
struct Share {
  uint32_t lane, lanes;

  __device__ explicit Share(int log2) : lane(threadIdx.x & ((1u << log2) - 1)), lanes(1u << log2) {}
};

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
                             uint32_t end, Share share) const {
    const int32_t* picked = order + item * picks.m;
#pragma unroll 4
    for (uint32_t i = begin + share.lane; i < end; i += share.lanes)
      add_to(sum, update(table, picked[i], column));
  }
};

// Sums each chunk of sorted picks that all name one row.
template <class T, int N, class Index>
__global__ void __launch_bounds__(kThreads)
    sum_chunks(const RowSums<T, N, Index> sums, Divisor<Index> chunks, Index size, int lanes_log2) {
  const Index i = global_thread<Index>() >> lanes_log2;
  const Share share(lanes_log2);
  const auto [row, column] = sums.packs.divide(smaller<Index>(i, size - 1));
  const auto [table, chunk] = chunks.divide(row);
  const Index item = sums.outer.divide(table).quotient;
  const int64_t first = item * sums.picks.m;
  const uint32_t begin = chunk * sums.chunk, end = begin + sums.chunk;
  const auto named = [&](uint32_t i) { return sums.picks.row(first + sums.order[first + i]); };
  const uint32_t in_range = sums.starts[item * (sums.picks.n + 1) + sums.picks.n];
  const bool is_one_row = i < size && end <= in_range && named(begin) == named(end - 1);
  Vector<Real<T>, N> sum{};
  if (is_one_row) sums.add_sorted(sum, item, table, column, begin, end, share);
  add_across_lanes(sum, share.lanes);
  if (is_one_row && share.lane == 0) sums.partials[i] = sum;
}

template <class T, int N, class Index>
__global__ void __launch_bounds__(kThreads)
    sum_rows(const RowSums<T, N, Index> sums, Divisor<Index> n, Index size, int lanes_log2,
             Vector<T, N>* out) {
  const Index i = global_thread<Index>() >> lanes_log2;
  const Share share(lanes_log2);
  const auto [out_row, column] = sums.packs.divide(smaller<Index>(i, size - 1));
  const auto [table, row] = n.divide(out_row);
  const Index item = sums.outer.divide(table).quotient;
  Vector<Real<T>, N> sum{};
  if (sums.order) {
    const uint32_t* starts = sums.starts + row + item * (sums.picks.n + 1);
    uint32_t begin = starts[0];
    const uint32_t end = starts[1];
    if (sums.chunks && end - begin >= 2 * sums.chunk) {
      const uint32_t first = (begin + sums.chunk - 1) / sums.chunk, last = end / sums.chunk;
      sums.add_sorted(sum, item, table, column, begin, first * sums.chunk, share);
#pragma unroll 4
      for (uint32_t chunk = first + share.lane; chunk < last; chunk += share.lanes) {
        add_to(sum, sums.partials[(table * sums.chunks + chunk) * sums.packs.value + column]);
      }
      begin = last * sums.chunk;
    }
    sums.add_sorted(sum, item, table, column, begin, end, share);
    add_across_lanes(sum, share.lanes);
  } else {
    uint32_t matches = 0;
#pragma unroll 4
    for (int pick = 0; pick < sums.picks.m; ++pick) {
      matches |= uint32_t{sums.picks.row(item * sums.picks.m + pick) == row} << pick;
    }
    for (; matches; matches &= matches - 1)
      add_to(sum, sums.update(table, __ffs(matches) - 1, column));
  }
  if (i < size && share.lane == 0) out[i] = narrow_all<T>(sum.element);
}

// Lanes share each sum where the sums are too few to fill the GPU.
int sharing_log2(int64_t sums, int64_t terms) {
  return floor_pow2_log2(
      std::min<int64_t>({few_elements() / 2 / std::max<int64_t>(sums, 1), terms / 4, kWarpSize}));
}

template <class T, int N>
cudaError_t sum_picks(const ScatterAdd& p, const ScatterPlan& plan, SortedPicks sorted,
                      void* partials, cudaStream_t stream) {
  const RowPicks& picks = p.picks;
  const int64_t packs = p.row_size / N, columns = picks.items * picks.outer * packs;
  const int64_t row_sums = columns * picks.n;
  const int row_lanes_log2 = plan.sorts ? sharing_log2(row_sums, picks.m) : 0;
  // Chunks are not worth a launch if a row's lanes would soon add up all the picks.
  const int64_t chunks = picks.m <= 32 << row_lanes_log2 ? 0 : plan.chunks,
                chunk_sums = columns * chunks;
  const int chunk_lanes_log2 = sharing_log2(chunk_sums, plan.chunk);
  return visit_index(columns * std::max(picks.n, picks.m), [&]<class Index>(Index) {
    const RowSums<T, N, Index> sums{picks,
                                    static_cast<const Vector<T, N>*>(p.updates),
                                    sorted.order,
                                    sorted.starts,
                                    static_cast<Vector<Real<T>, N>*>(partials),
                                    static_cast<uint32_t>(plan.chunk),
                                    static_cast<uint32_t>(chunks),
                                    Divisor<Index>(packs),
                                    Divisor<Index>(picks.outer)};
    JAXOPS_TRY(run(sum_chunks<T, N, Index>,
                   Grid::covering(chunk_sums << chunk_lanes_log2, kThreads), stream, sums,
                   Divisor<Index>(chunks), chunk_sums, chunk_lanes_log2));
    return run(sum_rows<T, N, Index>, Grid::covering(row_sums << row_lanes_log2, kThreads), stream,
               sums, Divisor<Index>(picks.n), row_sums, row_lanes_log2,
               static_cast<Vector<T, N>*>(p.table));
  });
}

}  // namespace

cudaError_t launch(const ScatterAdd& p, Workspace workspace, cudaStream_t stream) {
  const RowPicks& picks = p.picks;
  if (picks.items * picks.outer * picks.n * p.row_size == 0) return cudaSuccess;
  const ScatterPlan plan(picks.outer, picks.n, picks.m, p.row_size, byte_width(p.type));
  if (picks.m > INT32_MAX || workspace.bytes < picks.items * plan.sorting_bytes()) {
    return cudaErrorInvalidValue;
  }
  const bool is_narrow = suits_fixed_point(p, plan, workspace);
  if (plan.sorts && (!is_narrow || picks.m <= kFewScanned * kMaxThreads)) {
    if (const auto launched = try_scatter_by_owners(p, stream)) return *launched;
  }
  Carver carver{workspace.data};
  if (is_narrow) return scatter_in_fixed_point(p, carver, stream);
  void* partials = carver.take<char>(picks.items * plan.partials_bytes);
  SortedPicks sorted{};
  if (plan.sorts) {
    sorted = {carver.take<int32_t>(picks.items * plan.order_bytes),
              carver.take<uint32_t>(picks.items * plan.starts_bytes)};
    JAXOPS_TRY(sort_picks(picks, plan, sorted, carver, stream));
  }
  return visit_float(p.type, [&]<class T>(T) {
    constexpr int kPack = Vector<T>::kSize;
    return p.row_size % kPack == 0 ? sum_picks<T, kPack>(p, plan, sorted, partials, stream)
                                   : sum_picks<T, 1>(p, plan, sorted, partials, stream);
  });
}

}  // namespace jaxops::cuda
