// Turns the partial sums of exponentials of an item's beams into their normalisers.
#pragma once

#include "cuda/device.cuh"

namespace jaxops::cuda {

// The order of the additions follows from a row's length alone, so a row has the same bits in any
// batch and with any block size.
struct Normalizers {
  const char* partials;  // of the first row, or null if each logit is a term
  int64_t row_bytes;
  uint32_t terms;  // 0 if the logits are already normalised
  int lanes_log2;  // that share a row

  static constexpr int kBatch = 4;

  static Normalizers of(const SelectPlan& plan, bool normalizes, const char* workspace) {
    const uint32_t terms = !normalizes ? 0 : plan.levels ? plan.partials : plan.n;
    return {plan.levels ? workspace + plan.level_offset(plan.levels + 1) : nullptr,
            plan.row_bytes(), terms, std::min(ceil_log2(ceil_div(terms, kBatch)), 5)};
  }
};

// The whole warp must call it, with the same row in the lanes that share one.
template <class T>
__device__ __forceinline__ ExpSum<Real<T>> sum_row(const BeamRanking<T>& ranking,
                                                   const Normalizers& sums, int64_t row) {
  using Sum = ExpSum<Real<T>>;
  const auto under = [](Sum term, Real<T> max) {
    return term.max == -kInfinity<Real<T>> ? 0 : term.sum * fast_exp(term.max - max);
  };
  const uint32_t lanes = 1u << sums.lanes_log2;
  const T* logits = ranking.elements() + row * sums.terms;
  Sum total{-kInfinity<Real<T>>, 0};
#pragma unroll 1
  for (uint32_t i = threadIdx.x & (lanes - 1); i < sums.terms; i += Normalizers::kBatch * lanes) {
    Sum batch[Normalizers::kBatch];
    if (sums.partials) {
      const auto* partials = reinterpret_cast<const Sum*>(sums.partials + row * sums.row_bytes);
#pragma unroll
      for (int b = 0; b < Normalizers::kBatch; ++b)
        batch[b] = partials[smaller(i + b * lanes, sums.terms - 1)];
    } else {
#pragma unroll
      for (int b = 0; b < Normalizers::kBatch; ++b)
        batch[b] = {widen(logits[smaller(i + b * lanes, sums.terms - 1)]), 1};
    }
    Real<T> max = total.max;
#pragma unroll
    for (int b = 0; b < Normalizers::kBatch; ++b) max = max_or_nan(max, batch[b].max);
    total = {max, under(total, max)};
#pragma unroll
    for (int b = 0; b < Normalizers::kBatch; ++b)
      total.sum += i + b * lanes < sums.terms ? under(batch[b], max) : 0;
  }
  const Real<T> max = highest_of_lanes(total.max, lanes);
  return {max, sum_lanes(under(total, max), lanes)};
}

template <class T>
__device__ __forceinline__ void score_rows(const BeamRanking<T>& ranking, const Normalizers& sums,
                                           int64_t first_row, uint32_t rows,
                                           typename BeamRanking<T>::RowState* states) {
  const uint32_t lane = threadIdx.x & ((1u << sums.lanes_log2) - 1);
#pragma unroll 1
  for (uint32_t first = (threadIdx.x - lane_id()) >> sums.lanes_log2; first < rows;
       first += blockDim.x >> sums.lanes_log2) {
    const uint32_t wanted = first + (lane_id() >> sums.lanes_log2), row = smaller(wanted, rows - 1);
    const auto given = ranking.given(first_row + row);
    const ExpSum<Real<T>> total = sum_row(ranking, sums, first_row + row);
    if (wanted < rows && lane == 0) states[row] = ranking.row_state(given, total);
  }
}

}  // namespace jaxops::cuda
