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

// A row's marks are a word that holds its log-sum-exp, two bits for each token, and then a bit for
// each group of at least four tokens, set if its maximum must be found again.
constexpr uint32_t kPenalized = 1, kBanned = 2;

JAXOPS_INLINE constexpr int64_t token_mark_words(int64_t vocab) { return 1 + ceil_div(vocab, 16); }

JAXOPS_INLINE constexpr int64_t mark_words(int64_t vocab) {
  return round_up(token_mark_words(vocab) + ceil_div(vocab, 4 * 32), 4);
}

template <class T>
struct ConstrainedRanking : BeamRanking<T> {
  uint32_t* marks;  // [rows, words]
  int64_t words;
  float penalty;

  // The logit that has the token's constrained log-probability.
  JAXOPS_INLINE float value_at(int64_t row, uint32_t token, T logit) const {
    return value_under(row, marks[row * words + 1 + token / 16], token, logit);
  }

  // The same, given the word that holds the token's mark.
  JAXOPS_INLINE float value_under(int64_t row, uint32_t word, uint32_t token, T logit) const {
    const uint32_t mark = word >> 2 * (token % 16);
    const float normalizer = bit_cast<float>(marks[row * words]), x = widen(logit);
    const float penalized = mark & kPenalized ? std::fma(x - normalizer, penalty, normalizer) : x;
    return mark & kBanned ? -kInfinity<float> : penalized;
  }
};

// Gives `visit` this member's share of a row's constrained tokens, and their marks.
template <class Team, class Visit>
JAXOPS_INLINE void for_each_constrained(const ConstrainedStep& p, int64_t row, int64_t call,
                                        Team team, Visit visit) {
  const int32_t* history = p.history + row * p.width;
  const int32_t filled = p.length[call], length = smaller(larger(filled, 0), p.width);
  const int32_t banned = filled < p.min_length ? p.banned_count : p.always_banned;
  JAXOPS_NO_UNROLL
  for (int64_t i = team.member(); i < int64_t{length} + banned; i += team.size()) {
    uint32_t token, mark = kBanned;
    if (i < length) {
      token = history[i];
      bool repeats = p.ngram > 0 && i >= p.ngram - 1;
      for (int32_t back = 1; repeats && back < p.ngram; ++back)
        repeats = history[i - back] == history[length - back] && history[i - back] >= 0;
      mark = repeats ? kBanned : p.penalty != 1 ? kPenalized : 0;
    } else {
      token = p.banned[call * p.banned_count + i - length];
    }
    if (mark && token < p.step.vocab) visit(token, mark);
  }
}

// Raises each stale group's maximum from -inf. The members of a team share out a large group.
template <class T, class Team>
JAXOPS_INLINE void reread_groups(const ConstrainedRanking<T>& ranking, int64_t row,
                                 const uint32_t* stale, float* maxima, int group_log2, Team team) {
  const uint32_t vocab = ranking.problem.vocab;
  const T* logits = ranking.elements() + row * vocab;
  const int piece_log2 = team.size() == 1 ? group_log2 : smaller(group_log2, 4);
  JAXOPS_NO_UNROLL
  for (uint32_t piece = team.member(); piece <= (vocab - 1) >> piece_log2; piece += team.size()) {
    const uint32_t group = piece >> (group_log2 - piece_log2);
    if (!(stale[group / 32] >> group % 32 & 1)) continue;
    const uint32_t last = smaller((piece + 1) << piece_log2, vocab) - 1;
    float best = -kInfinity<float>;
    JAXOPS_NO_UNROLL
    for (uint32_t first = piece << piece_log2; first <= last; first += 16) {
      const uint32_t word = ranking.marks[row * ranking.words + 1 + first / 16];
      for (uint32_t e = 0; e < 16; ++e) {
        const uint32_t token = smaller(first + e, last);
        const float other = ranking.value_under(row, word, token, logits[token]);
        best = other > best || other != other ? other : best;
      }
    }
    team.raise(maxima[group], best);
  }
}

// Writes a row's marks, and mends its `maxima` if it has any. A team is one CPU thread or a block.
template <class T, class Team>
JAXOPS_INLINE void constrain_row(const ConstrainedStep& p, const ConstrainedRanking<T>& ranking,
                                 int64_t row, float normalizer, float* maxima, int group_log2,
                                 Team team) {
  const int64_t call = row / p.rows;
  const uint32_t vocab = p.step.vocab, me = team.member(), stride = team.size();
  const T* logits = ranking.elements() + row * vocab;
  uint32_t* marks = ranking.marks + row * ranking.words;
  const uint32_t unmarked = p.tree.nodes ? kBanned * 0x55555555u : 0;
  for (uint32_t i = 1 + me; i < ranking.words; i += stride) marks[i] = unmarked;
  if (me == 0) marks[0] = bit_cast<uint32_t>(normalizer);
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
  for_each_constrained(p, row, call, team, [&](uint32_t token, uint32_t mark) {
    team.set_bits(marks[1 + token / 16], mark << 2 * (token % 16));
  });
  if (!maxima) return;
  team.sync();

  const auto value = [&](uint32_t token) { return ranking.value_at(row, token, logits[token]); };
  if (p.tree.nodes) {
    for (uint32_t i = first + me; i < end; i += stride) {
      const uint32_t token = allowed[i];
      if (token < vocab) team.raise(maxima[token >> group_log2], value(token));
    }
    return;
  }
  uint32_t* stale = marks + token_mark_words(vocab);
  for_each_constrained(p, row, call, team, [&](uint32_t token, uint32_t) {
    // A member that reads another's -inf finds the group stale, as it is.
    const uint32_t group = token >> group_log2;
    const float max = maxima[group], constrained = value(token);
    if (widen(logits[token]) < max && constrained <= max) return;
    maxima[group] = -kInfinity<float>;
    team.set_bits(stale[group / 32], 1u << group % 32);
  });
  team.sync();
  reread_groups(ranking, row, stale, maxima, group_log2, team);
}

}  // namespace jaxops
