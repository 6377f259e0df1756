// The beam_search_step problem, and its ranking for the selection core.
#pragma once

#include "core/order.h"

namespace jaxops {

struct BeamStep {
  const void* logits;    // [items, beams, vocab]
  const void* scores;    // [items, beams], in Real of the logits' type
  const bool* finished;  // [items, beams], or null
  int32_t* ids;          // [items, k]
  void* new_scores;      // [items, k]
  int32_t* parents;      // [items, k]
  int64_t items, beams, vocab, k;
  FloatType type;
  int32_t end_id;
  bool normalize;
};

// The sum of exp(x - max) over some logits. `max` is NaN if any of them is.
template <class Float>
struct alignas(2 * sizeof(Float)) ExpSum {
  Float max, sum;
};

// Orders candidates by score, then lower beam, then logit, then lower token.
template <class Rank>
struct alignas(16) CandidateKey {
  RankedPosition<Rank> beam, token;

  JAXOPS_INLINE static CandidateKey lowest_with(Rank rank) {
    return {RankedPosition<Rank>::lowest_with(rank), {0}};
  }

  JAXOPS_INLINE Rank rank() const { return beam.rank(); }
  JAXOPS_INLINE uint32_t position() const { return token.position(); }

  JAXOPS_INLINE CandidateKey moved_to(uint32_t position) const {
    return {beam, token.moved_to(position)};
  }

  JAXOPS_INLINE CandidateKey at_end_of_group(int group_log2) const {
    return {beam, token.at_end_of_group(group_log2)};
  }

  JAXOPS_INLINE bool operator>(const CandidateKey& other) const {
    // No short circuit: this form compiles to the fewest instructions.
    return (beam > other.beam) | (!(other.beam > beam) & (token > other.token));
  }
};

// An item's rows are its beams. A candidate's score never falls as its logit rises, so the
// highest logit of a group of tokens is also the group's best candidate.
template <class T>
struct BeamRanking {
  using Element = T;
  using Value = Real<T>;
  using Rank = RankOf<T>;
  using Key = CandidateKey<Rank>;
  static constexpr bool kScoresRows = true;
  static constexpr Value kImpossible = -kInfinity<Value>;

  struct GivenRow {
    Value score;
    bool finished;
  };

  struct alignas(16) RowState {
    Value score, max, log_sum;
    int32_t only_token;  // what a finished beam offers; negative for a running one
  };

  BeamStep problem;

  JAXOPS_INLINE const T* elements() const { return static_cast<const T*>(problem.logits); }
  JAXOPS_INLINE static Value value(T logit) { return widen(logit); }
  JAXOPS_INLINE static Value value_at(int64_t, uint32_t, T logit) { return widen(logit); }
  JAXOPS_INLINE static T lowest() { return narrow<T>(kImpossible); }
  JAXOPS_INLINE static uint32_t row_of(const Key& key) { return key.beam.position(); }

  JAXOPS_INLINE GivenRow given(int64_t row) const {
    return {static_cast<const Value*>(problem.scores)[row],
            problem.finished && problem.finished[row]};
  }

  // `total` is the row's sum, or has a maximum of -inf if its logits are taken as they are.
  JAXOPS_INLINE RowState row_state(GivenRow row, ExpSum<Value> total) const {
    // +inf would give NaN for some tokens only, and break the order by logit.
    const Value score = row.score == kInfinity<Value> ? NAN : row.score;
    if (row.finished) return {score, 0, 0, problem.end_id};
    if (total.max == kImpossible) return {score, 0, 0, -1};
    return {score, total.max, std::log(total.sum), -1};
  }

  JAXOPS_INLINE bool hides_values() const { return problem.finished; }

  // A finished beam's logits count as 0 for its end token and -inf for the rest. `value` is the
  // highest of the group of 2^span_log2 tokens at `position`.
  JAXOPS_INLINE static Value visible(const RowState& row, Value value, uint32_t position,
                                     int span_log2) {
    if (row.only_token < 0) return value;
    return static_cast<uint32_t>(row.only_token) >> span_log2 == position ? 0 : kImpossible;
  }

  JAXOPS_INLINE static Value score(const RowState& row, Value logit) {
    const Value sum = row.score + (logit - row.max - row.log_sum);
    return row.score == kImpossible ? kImpossible : sum;
  }

  JAXOPS_INLINE static Key key(const RowState& row, uint32_t beam, Value logit, uint32_t position) {
    return {RankedPosition<Rank>::of(score_rank(score(row, logit)), beam),
            RankedPosition<Rank>::of(score_rank(logit), position)};
  }

  JAXOPS_INLINE void write(int64_t slot, const Key& key) const {
    problem.ids[slot] = key.token.position();
    static_cast<Value*>(problem.new_scores)[slot] = score_of_rank<Value>(key.beam.rank());
    problem.parents[slot] = key.beam.position();
  }
};

}  // namespace jaxops
