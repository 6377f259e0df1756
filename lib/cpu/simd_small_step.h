// beam_search_step on items so small that each lane of a vector takes one.
#pragma once

#include "cpu/simd.h"
#include "cpu/simd_transpose.h"

namespace jaxops::cpu {
namespace {

// A few items' candidates, as the ranks in their keys. Those that have been taken are 0.
template <class Float>
struct LaneCandidates {
  using Ranking = BeamRanking<Float>;
  using Rank = typename Ranking::Rank;
  using Floats = Batch<Float>;
  using Ranks = Batch<Rank>;
  static constexpr int kLanes = Floats::size;

  Ranking ranking;
  int64_t first_item;
  int items;
  alignas(64) Rank scores[kMaxSmallStep][kLanes], logits[kMaxSmallStep][kLanes];

  // `given` is the beam's tokens, kSoftmaxWidth apart.
  void add_beam(int32_t beam, const Float* given) {
    const BeamStep& p = ranking.problem;
    const auto at = [&](int64_t token) {
      return Floats::load_aligned(given + token * kSoftmaxWidth);
    };
    Floats max(-kInfinity<Float>), sum(0);
    if (p.normalize) {
      for (int64_t token = 0; token < p.vocab; ++token)
        max = xsimd::select(at(token) > max || xsimd::isnan(at(token)), at(token), max);
      for (int64_t token = 0; token < p.vocab; ++token) sum = add_exp(sum, at(token) - max);
      // An infinite or NaN maximum makes the sum NaN, as it does in jax.nn.
      sum += max - max;
    }
    alignas(64) Float score[kLanes] = {}, maxima[kLanes], sums[kLanes];
    int32_t only_token[kLanes] = {};
    max.store_aligned(maxima), sum.store_aligned(sums);
    for (int i = 0; i < items; ++i) {
      const auto row =
          ranking.row_state(ranking.given((first_item + i) * p.beams + beam), {maxima[i], sums[i]});
      score[i] = row.score, maxima[i] = row.max, sums[i] = row.log_sum,
      only_token[i] = row.only_token;
    }
    for (int32_t token = 0, vocab = p.vocab; token < vocab; ++token) {
      const Float* __restrict from = given + token * kSoftmaxWidth;
      Rank* __restrict to_scores = scores[beam * vocab + token], * __restrict to_logits =
                                                                     logits[beam * vocab + token];
#pragma GCC unroll 1
      for (int i = 0; i < kLanes; ++i) {
        const typename Ranking::RowState row{score[i], maxima[i], sums[i], only_token[i]};
        const Float logit = Ranking::visible(row, from[i], token, 0);
        to_scores[i] = score_rank(Ranking::score(row, logit)), to_logits[i] = score_rank(logit);
      }
    }
  }

  // Writes each item's best remaining candidate as its result number `place`.
  void take_best(int64_t place) {
    const BeamStep& p = ranking.problem;
    Ranks best_score(0), best_beam(0), best_token(0);
    for (int64_t beam = 0, i = 0; beam < p.beams; ++beam) {
      Ranks logit(0), score(0), token(0);
      for (int64_t each = 0; each < p.vocab; ++each, ++i) {
        const auto leads = Ranks::load_aligned(logits[i]) > logit;
        logit = xsimd::max(Ranks::load_aligned(logits[i]), logit);
        score = xsimd::max(Ranks::load_aligned(scores[i]), score);
        token = xsimd::select(leads, Ranks(each), token);
      }
      best_beam = xsimd::select(score > best_score, Ranks(beam), best_beam);
      best_token = xsimd::select(score > best_score, token, best_token);
      best_score = xsimd::max(score, best_score);
    }
    alignas(64) Rank beams[kLanes], tokens[kLanes];
    best_beam.store_aligned(beams), best_token.store_aligned(tokens);
    for (int lane = 0; lane < items; ++lane) {
      const int64_t i = beams[lane] * p.vocab + tokens[lane];
      ranking.write((first_item + lane) * p.k + place,
                    {RankedPosition<Rank>::of(scores[i][lane], beams[lane]),
                     RankedPosition<Rank>::of(logits[i][lane], tokens[lane])});
      scores[i][lane] = logits[i][lane] = 0;
    }
  }
};

template <class T>
[[gnu::flatten]] void step_small_items(const BeamStep& p, int64_t first_item, int items) {
  using Float = Real<T>;
  constexpr int kRoom = (kMaxSmallStep + kTransposeSlack) * kSoftmaxWidth;
  const int64_t n = p.beams * p.vocab;
  alignas(64) Float rows[kRoom], tile[kRoom];
  widen_row(static_cast<const T*>(p.logits) + first_item * n, items * n, rows);
  memset(rows + items * n, 0, ((kSoftmaxWidth - items) * n + kTransposeSlack) * sizeof(Float));
  rows_to_columns(rows, n, tile);
  LaneCandidates<Float> candidates;
  candidates.ranking = {p};
  for (int column = 0; column < items; column += candidates.kLanes) {
    candidates.first_item = first_item + column;
    candidates.items = smaller(items - column, candidates.kLanes);
    for (int32_t beam = 0; beam < p.beams; ++beam)
      candidates.add_beam(beam, tile + beam * p.vocab * kSoftmaxWidth + column);
    for (int64_t place = 0; place < p.k; ++place) candidates.take_best(place);
  }
}

}  // namespace
}  // namespace jaxops::cpu
