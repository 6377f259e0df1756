// The transpose of gather for narrow rows, where sorting would cost more than adding atomically.
#pragma once

#include "cuda/fixed_point.cuh"

namespace jaxops::cuda {

// One for each element of the result.
struct FixedPointCells {
  unsigned long long* sums;
  uint32_t* largest;
  uint32_t count;
  FixedPoint format;
};

template <class T>
struct FixedPointTerms {
  RowPicks picks;
  const T* updates;
  uint32_t count;
  Divisor<uint32_t> row_size, m, outer;
};

static __global__ void clear_cells(uint4* cells, uint32_t vectors) {
  if (const uint32_t i = global_thread<uint32_t>(); i < vectors) cells[i] = {};
}

// In 21-bit pieces, whose sums over a warp fit the instruction's 32 bits.
__device__ __forceinline__ uint64_t sum_among(uint32_t lanes, uint64_t term) {
  const auto piece = [&](int first, uint32_t mask) {
    return uint64_t{__reduce_add_sync(lanes, uint32_t(term >> first) & mask)} << first;
  };
  return piece(0, (1 << 21) - 1) + piece(21, (1 << 21) - 1) + piece(42, ~0u);
}

// Lanes with the same cell act as one, so that a much-picked row does not queue them all.
template <class T, bool kAdds>
__global__ void visit_terms(const FixedPointTerms<T> terms, const FixedPointCells cells) {
  const uint32_t i = global_thread<uint32_t>(), at = smaller(i, terms.count - 1);
  const float term = widen(terms.updates[at]);
  const auto [update_row, column] = terms.row_size.divide(at);
  const auto [table, pick] = terms.m.divide(update_row);
  const int32_t row = terms.picks.row(terms.outer.divide(table).quotient * terms.m.value + pick);
  const uint32_t active = __ballot_sync(kAllLanes, i < terms.count && row >= 0 && term != 0);
  if (!(active >> lane_id() & 1)) return;
  const uint32_t cell = (table * uint32_t(terms.picks.n) + row) * terms.row_size.value + column;
  const uint32_t largest = kAdds ? cells.largest[cell] : 0;
  const uint32_t same = __match_any_sync(active, cell);
  const bool shared = same & (same - 1), leads = count_lower_lanes(same) == 0;
  if constexpr (kAdds) {
    uint64_t sum = cells.format.encode(term, largest);
    if (shared) sum = sum_among(same, sum);
    if (leads) atomicAdd(cells.sums + cell, sum);
  } else {
    uint32_t magnitude = magnitude_bits(term);
    if (shared) magnitude = __reduce_max_sync(same, magnitude);
    // A much-picked row seldom needs the atomic.
    if (leads && !(shared && cells.largest[cell] >= magnitude))
      atomicMax(cells.largest + cell, magnitude);
  }
}

template <class T>
__global__ void decode_cells(const FixedPointCells cells, T* out) {
  if (const uint32_t i = global_thread<uint32_t>(); i < cells.count)
    out[i] = narrow<T>(cells.format.decode(cells.sums[i], cells.largest[i]));
}

inline bool suits_fixed_point(const ScatterAdd& p, const ScatterPlan& plan, Workspace workspace) {
  const int64_t items = p.picks.items, picks = items * p.picks.m,
                columns = p.picks.outer * p.row_size;
  // The sort's launches cost as much as a million terms, and sorting a pick as much as two.
  return plan.cells_bytes && workspace.bytes >= items * plan.cells_bytes &&
         std::max(picks, items * columns * p.picks.n) <= ScatterPlan::kMaxFixedPoint &&
         picks * columns <= (1 << 20) + 2 * picks;
}

inline cudaError_t scatter_in_fixed_point(const ScatterAdd& p, Carver carver, cudaStream_t stream) {
  constexpr int kThreads = 256;
  const RowPicks& picks = p.picks;
  const int64_t columns = picks.items * picks.outer * p.row_size, count = columns * picks.n,
                room = round_up(count, 4);
  const FixedPointCells cells{carver.take<unsigned long long>(8 * room),
                              carver.take<uint32_t>(4 * room), static_cast<uint32_t>(count),
                              FixedPoint(picks.m)};
  JAXOPS_TRY(run(clear_cells, Grid::covering(3 * room / 4, kThreads), stream,
                 reinterpret_cast<uint4*>(cells.sums), 3 * room / 4));
  return visit_narrow_float(p.type, [&]<class T>(T) {
    const FixedPointTerms<T> terms{picks,
                                   static_cast<const T*>(p.updates),
                                   static_cast<uint32_t>(columns * picks.m),
                                   Divisor<uint32_t>(p.row_size),
                                   Divisor<uint32_t>(picks.m),
                                   Divisor<uint32_t>(picks.outer)};
    for (const auto pass : {visit_terms<T, false>, visit_terms<T, true>})
      JAXOPS_TRY(run(pass, Grid::covering(terms.count, kThreads), stream, terms, cells));
    return run(decode_cells<T>, Grid::covering(count, kThreads), stream, cells,
               static_cast<T*>(p.table));
  });
}

}  // namespace jaxops::cuda
