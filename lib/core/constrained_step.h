// beam_search_step under the built-in constraints, still in one read of the logits.
//
// The read finds each row's normaliser and group maxima as usual. Then the row's constrained tokens
// are marked, and only the groups whose maximum that changes are read again.
#pragma once

#include "core/beam_step.h"

namespace jaxops {

// Nodes are numbered breadth first, so a node's children are adjacent, and sorted by token.
struct PrefixTree {
  const int32_t* first_child;  // [calls, size + 1]
  const int32_t* tokens;       // [calls, size], that lead to each node
  const int32_t* nodes;        // [calls, rows], where each beam is; null without a tree
  int32_t size;
};

struct ConstrainedStep {
  BeamStep step;
  const int32_t* history;  // [calls, rows, width], negative where padded
  const int32_t* length;   // [calls], columns of the history that are filled
  const int32_t* banned;   // [calls, banned_count]
  PrefixTree tree;
  int64_t rows;  // in a call
  int32_t width, banned_count;
  int32_t always_banned;  // the rest are free once the history has `min_length` columns
  int32_t min_length, ngram;
  float penalty;
};

// A row's marks are a word that holds its log-sum-exp, and then two bits for each token.
constexpr uint32_t kPenalized = 1, kBanned = 2;

JAXOPS_INLINE constexpr int64_t mark_words(int64_t vocab) {
  return round_up(1 + ceil_div(vocab, 16), 4);
}

template <class T>
struct ConstrainedRanking : BeamRanking<T> {
  uint32_t* marks;  // [rows, words]
  int64_t words;
  float penalty;

  JAXOPS_INLINE uint32_t* marks_of(int64_t row) const { return marks + row * words; }

  // The logit that has the token's constrained log-probability.
  JAXOPS_INLINE float value_at(int64_t row, uint32_t token, T logit) const {
    return marked_value(marks_of(row), token, logit);
  }

  JAXOPS_INLINE float marked_value(const uint32_t* row_marks, uint32_t token, T logit) const {
    const uint32_t mark = row_marks[1 + token / 16] >> 2 * (token % 16);
    const float normalizer = bit_cast<float>(row_marks[0]), x = widen(logit);
    const float penalized = mark & kPenalized ? std::fma(x - normalizer, penalty, normalizer) : x;
    return mark & kBanned ? -kInfinity<float> : penalized;
  }
};

struct MarkedToken {
  uint32_t token, mark;  // no mark if it is not constrained
};

// What may constrain a row: each column of its history, and then each banned token.
class Restrictions {
 public:
  JAXOPS_INLINE Restrictions(const ConstrainedStep& p, int64_t row, int64_t call)
      : p_(p),
        history_(p.history + row * p.width),
        banned_(p.banned + call * p.banned_count),
        length_(smaller(larger(p.length[call], 0), p.width)),
        size_(uint32_t(length_) +
              (p.length[call] < p.min_length ? p.banned_count : p.always_banned)) {}

  JAXOPS_INLINE int64_t size() const { return size_; }

  JAXOPS_INLINE MarkedToken operator[](int64_t i) const {
    if (i >= size_) return {};
    uint32_t token, mark = kBanned;
    if (i < length_) {
      token = history_[i];
      bool repeats = p_.ngram > 0 && i >= p_.ngram - 1;
      for (int32_t back = 1; repeats && back < p_.ngram; ++back)
        repeats = history_[i - back] == history_[length_ - back] && history_[i - back] >= 0;
      mark = repeats ? kBanned : p_.penalty != 1 ? kPenalized : 0;
    } else {
      token = banned_[i - length_];
    }
    return token < p_.step.vocab ? MarkedToken{token, mark} : MarkedToken{};
  }

 private:
  const ConstrainedStep& p_;
  const int32_t *history_, *banned_;
  const int32_t length_;
  const uint32_t size_;
};

// The highest of every `step`-th constrained logit from `first` to `last`. NaN is highest.
template <class T>
JAXOPS_INLINE float highest_value(const ConstrainedRanking<T>& ranking, const T* logits,
                                  const uint32_t* marks, uint32_t first, uint32_t last,
                                  uint32_t step) {
  constexpr uint32_t kBatch = 8;
  float best = -kInfinity<float>;
  JAXOPS_NO_UNROLL
  for (; first <= last; first += kBatch * step) {
    T batch[kBatch];
    for (uint32_t b = 0; b < kBatch; ++b) batch[b] = logits[smaller(first + b * step, last)];
    for (uint32_t b = 0; b < kBatch; ++b) {
      const float other = ranking.marked_value(marks, smaller(first + b * step, last), batch[b]);
      best = (other > best) | (other != other) ? other : best;
    }
  }
  return best;
}

// Writes a row's marks, and mends its `maxima` if it has any. A team is one CPU thread or a block,
// and only its last member needs an answer from `find_normalizer()`.
template <class T, class FindNormalizer, class Team>
JAXOPS_INLINE void constrain_row(const ConstrainedStep& p, const ConstrainedRanking<T>& ranking,
                                 int64_t row, uint32_t* marks, FindNormalizer find_normalizer,
                                 float* maxima, int group_log2, Team team) {
  const int64_t call = row < p.rows ? 0 : row / p.rows;
  const uint32_t vocab = p.step.vocab, me = team.member(), stride = team.size();
  const T* logits = ranking.elements() + row * vocab;
  const Restrictions restrictions(p, row, call);
  // These loads are in flight while the marks are cleared.
  MarkedToken next = restrictions[me];
  const uint32_t unmarked = p.tree.nodes ? kBanned * 0x55555555u : 0;
  JAXOPS_NO_UNROLL
  for (uint32_t i = 1 + me; i < ranking.words; i += stride) marks[i] = unmarked;
  team.sync();

  const int32_t* allowed = p.tree.tokens + call * p.tree.size;
  uint32_t first = 0, end = 0;
  if (p.tree.nodes) {
    const int32_t* first_child = p.tree.first_child + call * (p.tree.size + int64_t{1});
    const uint32_t node = p.tree.nodes[row], size = p.tree.size;
    if (node < size) end = smaller<uint32_t>(first_child[node + 1], size);
    if (node < size) first = smaller<uint32_t>(first_child[node], end);
    for (uint32_t i = first + me; i < end; i += stride) {
      const uint32_t token = allowed[i];
      if (token < vocab) team.clear_bits(marks[1 + token / 16], kBanned << 2 * (token % 16));
    }
    for (uint32_t g = me; maxima && g <= (vocab - 1) >> group_log2; g += stride)
      maxima[g] = -kInfinity<float>;
    team.sync();
  }

  const float normalizer = find_normalizer();
  if (me == stride - 1) marks[0] = bit_cast<uint32_t>(normalizer);
  JAXOPS_NO_UNROLL
  for (int64_t begin = 0; begin < restrictions.size(); begin += stride) {
    const auto [token, mark] = next;
    next = restrictions[begin + stride + me];
    const uint32_t bits = mark << 2 * (token % 16);
    const bool is_new = mark && !(team.set_bits(marks[1 + token / 16], bits) & bits);
    if (!maxima || p.tree.nodes) continue;
    // A group keeps its maximum if the token was below it and can only fall.
    const bool is_below = p.penalty >= 1 && widen(logits[token]) < maxima[token >> group_log2];
    team.find_maxima(is_new & !is_below, token >> group_log2, maxima,
                     [&](uint32_t group, uint32_t lane, uint32_t lanes) {
                       const uint32_t last = smaller((group + 1) << group_log2, vocab) - 1;
                       return highest_value(ranking, logits, marks, (group << group_log2) + lane,
                                            last, lanes);
                     });
  }
  if (!maxima || !p.tree.nodes) return;
  team.sync();
  for (uint32_t i = first + me; i < end; i += stride) {
    const uint32_t token = allowed[i];
    if (token < vocab)
      team.raise(maxima[token >> group_log2], ranking.marked_value(marks, token, logits[token]));
  }
}

}  // namespace jaxops
