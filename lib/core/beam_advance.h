// One step of a search's bookkeeping: running beams, finished pool, history and stop test.
#pragma once

#include "core/order.h"

namespace jaxops {

// The history has 2 * beams columns a step: the running beams, then the pool. A pool entry's
// parent is the beam that it stopped on or, with no token, its own column a step earlier, so one
// beam_search_decode reads the finished sequences.
struct SearchRecord {
  int32_t* history_ids;      // [items, max_steps, 2 * beams]
  int32_t* history_parents;  // same shape
  float* pool;               // [items, beams], best first, -inf where empty
  int32_t* steps;            // [items]
  bool* open;                // [items]
};

enum class EarlyStopping { kHeuristic, kWhenFull, kNever };

struct BeamAdvance {
  const int32_t* ids;      // [items, candidates], best first
  const float* scores;     // same shape
  const int32_t* parents;  // same shape
  const int32_t* eos_ids;  // [items, eos_count]
  SearchRecord before, after;
  int32_t* next_ids;  // [items, beams]
  float* next_scores;
  int32_t* next_parents;
  int64_t items;
  int32_t beams, candidates, eos_count, max_steps;
  double length_penalty;
  EarlyStopping early_stopping;
};

constexpr int32_t kNoToken = -1;

struct PoolEntry {
  float score;
  int32_t id, parent;
};

// Scratch entries that one item needs: the old pool, then the candidates that join it.
JAXOPS_INLINE constexpr int64_t advance_scratch_entries(int64_t beams) { return 2 * beams; }

// How many of the sorted entries have at least `rank`, or more than it if `strictly`.
JAXOPS_INLINE int32_t count_ahead(const PoolEntry* entries, int32_t count, uint32_t rank,
                                  bool strictly) {
  int32_t low = 0;
  while (low < count) {
    const int32_t middle = (low + count) / 2;
    const uint32_t other = score_rank(entries[middle].score);
    if (strictly ? other > rank : other >= rank) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

JAXOPS_RARE float power(double base, double exponent) { return std::pow(base, exponent); }

// Advances one item. A team is one CPU thread or a block of GPU threads.
template <class Team>
JAXOPS_INLINE void advance_item(const BeamAdvance& p, int64_t item, PoolEntry* scratch, Team team) {
  const int32_t beams = p.beams, me = team.member(), stride = team.size();
  const int64_t first_beam = item * beams, history_size = int64_t{p.max_steps} * 2 * beams;
  int32_t* history_ids = p.after.history_ids + item * history_size;
  int32_t* history_parents = p.after.history_parents + item * history_size;
  const auto candidate_at = [&](int32_t c) {
    const int64_t at = item * p.candidates + smaller(c, p.candidates - 1);
    return PoolEntry{p.scores[at], p.ids[at], p.parents[at]};
  };
  // All that a narrow search reads is asked for at once.
  PoolEntry candidate = candidate_at(me);
  const int32_t* eos_ids = p.eos_ids + item * p.eos_count;
  const int32_t steps = p.before.steps[item], first_eos = p.eos_count ? eos_ids[0] : kNoToken;
  const bool was_open = p.before.open[item];
  PoolEntry* old_pool = scratch;
  JAXOPS_NO_UNROLL
  for (int32_t i = me; i < beams; i += stride) {
    const float score = p.before.pool[first_beam + i];
    old_pool[i] = {score, kNoToken, beams + i};
    p.after.pool[first_beam + i] = score;
    p.next_ids[first_beam + i] = 0;
    p.next_scores[first_beam + i] = -kInfinity<float>;
    p.next_parents[first_beam + i] = i;
  }
  // The record is updated in place, unless XLA dropped the aliasing.
  if (p.after.history_ids != p.before.history_ids ||
      p.after.history_parents != p.before.history_parents) [[unlikely]] {
    JAXOPS_NO_UNROLL
    for (int64_t i = me; i < history_size; i += stride) {
      history_ids[i] = p.before.history_ids[item * history_size + i];
      history_parents[i] = p.before.history_parents[item * history_size + i];
    }
  }
  team.sync();
  if (!was_open || steps < 0 || steps >= p.max_steps) {
    if (me == 0) p.after.steps[item] = steps, p.after.open[item] = false;
    return;
  }

  const int32_t t = steps + 1;
  const auto penalty = [&](int32_t length) {
    if (p.length_penalty == 0) return 1.f;
    return p.length_penalty == 1 ? static_cast<float>(length) : power(length, p.length_penalty);
  };
  const float penalty_now = penalty(t);
  PoolEntry* joining = scratch + beams;
  int32_t running = 0, joined = 0;
  history_ids += int64_t{steps} * 2 * beams;
  history_parents += int64_t{steps} * 2 * beams;
  JAXOPS_NO_UNROLL
  for (int32_t begin = 0; begin < p.candidates; begin += stride) {
    const int32_t c = begin + me;
    if (begin > 0) candidate = candidate_at(c);
    bool stops = t == p.max_steps || candidate.id == first_eos;
    JAXOPS_NO_UNROLL
    for (int32_t e = 1; e < p.eos_count; ++e) stops |= candidate.id == eos_ids[e];
    const bool runs = c < p.candidates && !stops;
    const bool joins =
        c < smaller(beams, p.candidates) && stops && candidate.score != -kInfinity<float>;
    const int32_t beam = team.enumerate(runs, running);
    const int32_t slot = team.enumerate(joins, joined);
    if (runs && beam < beams) {
      p.next_ids[first_beam + beam] = history_ids[beam] = candidate.id;
      p.next_scores[first_beam + beam] = candidate.score;
      p.next_parents[first_beam + beam] = history_parents[beam] = candidate.parent;
    }
    if (joins) joining[slot] = {candidate.score / penalty_now, candidate.id, candidate.parent};
  }
  team.sync();

  const float best_running = p.next_scores[first_beam];
  JAXOPS_NO_UNROLL
  for (int32_t i = running + me; i < beams; i += stride) history_ids[i] = 0, history_parents[i] = i;
  // Both lists are sorted, so each entry finds its own place. Older entries win ties.
  JAXOPS_NO_UNROLL
  for (int32_t i = me; i < beams + joined; i += stride) {
    const PoolEntry entry = scratch[i];
    const uint32_t rank = score_rank(entry.score);
    const int32_t place = i < beams ? i + count_ahead(joining, joined, rank, true)
                                    : i - beams + count_ahead(old_pool, beams, rank, false);
    if (place >= beams) continue;
    p.after.pool[first_beam + place] = entry.score;
    history_ids[beams + place] = entry.id;
    history_parents[beams + place] = entry.parent;
    if (place < beams - 1) continue;

    // A NaN fails the comparison and keeps the item open, so that it reaches the result.
    const bool may_grow = p.early_stopping == EarlyStopping::kNever && p.length_penalty > 0;
    const float best = best_running / (may_grow ? penalty(p.max_steps) : penalty_now);
    const bool full = entry.score != -kInfinity<float>;
    const bool closes =
        (full && p.early_stopping == EarlyStopping::kWhenFull) || best <= entry.score;
    p.after.steps[item] = t;
    p.after.open[item] = t < p.max_steps && !closes;
  }
}

}  // namespace jaxops
