// A few queries' attention over a chunk of keys and values.
#pragma once

#include "cpu/simd.h"
#include "cpu/simd_pack.h"

namespace jaxops::cpu {
namespace {

// Lane k of the result is the sum of `rows[k]`. xsimd 14's `haddp` mixes up the lanes on AVX-512.
template <class Floats>
JAXOPS_INLINE Floats sum_each(Floats (&rows)[Floats::size]) {
#pragma GCC unroll 4
  for (size_t half = Floats::size / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (size_t k = 0; k < half; ++k)
      rows[k] = zip<false>(rows[k], rows[k + half]) + zip<true>(rows[k], rows[k + half]);
  }
  return rows[0];
}

template <class Float>
void score_keys(const Float* query, const Float* const* keys, int64_t count, int64_t size,
                Float scale, Float* scores) {
  using Floats = Batch<Float>;
  // A last few keys are not worth a vector of them.
  constexpr int64_t kFew = Floats::size / 4;
  int64_t first = 0;
  for (; first < count - kFew; first += Floats::size) {
    Floats sums[Floats::size];
#pragma GCC unroll 16
    for (size_t k = 0; k < Floats::size; ++k) sums[k] = Floats(0);
    for (int64_t i = 0; i < size; i += Floats::size) {
      const Floats part = Floats::load_unaligned(query + i);
#pragma GCC unroll 16
      for (size_t k = 0; k < Floats::size; ++k)
        sums[k] = xsimd::fma(part, Floats::load_unaligned(keys[first + k] + i), sums[k]);
    }
    xsimd::fma(sum_each(sums), Floats(scale), Floats::load_unaligned(scores + first))
        .store_unaligned(scores + first);
  }
  for (; first < count; ++first) {
    Floats sum(0);
    for (int64_t i = 0; i < size; i += Floats::size)
      sum = xsimd::fma(Floats::load_unaligned(query + i), Floats::load_unaligned(keys[first] + i),
                       sum);
    scores[first] += scale * xsimd::reduce_add(sum);
  }
}

// Adds to `sums` from `first` on, N vectors at a time, and returns where it stopped.
template <int N, class Float>
JAXOPS_INLINE int64_t weigh_values(const Float* weights, const Float* const* values, int64_t count,
                                   int64_t first, int64_t size, Float decay, Float* sums) {
  using Math = SimdMath<Float, N>;
  using Value = typename Math::Value;
  for (; first + Value::kSize <= size; first += Value::kSize) {
    Value sum = Value::load(sums + first) * decay;
    for (int64_t k = 0; k < count; ++k)
      sum = Math::fma(weights[k], Value::load(values[k] + first), sum);
    sum.store(sums + first);
  }
  return first;
}

// Turns scores into weights, adds those to `total`, and returns the factor for earlier sums.
template <class Float>
JAXOPS_INLINE Float weigh_scores(Float* scores, int64_t count, ExpSum<Float>& total) {
  using Math = SimdMath<Float, 1>;
  using Floats = Batch<Float>;
  Floats best(total.max), sum(0);
  for (int64_t k = 0; k < count; k += Floats::size)
    best = xsimd::max(best, Floats::load_unaligned(scores + k));
  const Float max = highest_lane(best), base = max == -kInfinity<Float> ? 0 : max;
  const auto under_base = [&](const typename Math::Value& x) {
    return Math::exp2((x - base) * kLog2e<Float>);
  };
  for (int64_t k = 0; k < count; k += Floats::size) {
    const auto weights = under_base(Math::Value::load(scores + k));
    weights.store(scores + k);
    sum += weights.part[0];
  }
  const Float decay = under_base(total.max).part[0].get(0);
  total = {max, total.sum * decay + xsimd::reduce_add(sum)};
  return decay;
}

// Each step is a long chain, so it is taken for all the queries before the next.
template <class Float>
void attend_chunk(const AttentionQueries<Float>& queries, const AttentionChunk<Float>& chunk,
                  int64_t size, Float scale, Float (*scores)[kAttentionChunk]) {
  const int64_t count = chunk.count;
  for (int64_t q = 0; q < queries.count; ++q)
    score_keys(queries.rows + q * size, chunk.keys, count, size, scale, scores[q]);
  Float decays[kAttentionQueries];
  for (int64_t q = 0; q < queries.count; ++q)
    decays[q] = weigh_scores(scores[q], count, queries.totals[q]);
  for (int64_t q = 0; q < queries.count; ++q) {
    Float* sums = queries.sums + q * size;
    int64_t done = weigh_values<8>(scores[q], chunk.values, count, 0, size, decays[q], sums);
    done = weigh_values<4>(scores[q], chunk.values, count, done, size, decays[q], sums);
    done = weigh_values<2>(scores[q], chunk.values, count, done, size, decays[q], sums);
    weigh_values<1>(scores[q], chunk.values, count, done, size, decays[q], sums);
  }
}

}  // namespace
}  // namespace jaxops::cpu
