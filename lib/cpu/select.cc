// The selection core, under top_k and beam_search_step. One SIMD pass finds the highest value in
// each group of elements. The best k elements lie in the best k groups, and only those are reread.
#include <memory>

#include "cpu/best_keys.h"
#include "cpu/rows.h"
#include "cpu/run.h"
#include "cpu/simd.h"
#include "cpu/team.h"

namespace jaxops::cpu {
namespace {

template <class Ranking>
class Selection {
  using Element = typename Ranking::Element;
  using Value = typename Ranking::Value;
  using Key = typename Ranking::Key;
  using RowState = typename Ranking::RowState;
  using Partial = ExpSum<Real<Element>>;

 public:
  // May change a row's values, and then mends the maxima of its groups.
  using Amend = std::function<void(int64_t row, const RowState&, Value* maxima, int group_log2)>;

  Selection(const Ranking& ranking, int64_t rows, int64_t n, int64_t k, Amend amend = nullptr)
      : ranking_(ranking),
        amend_(std::move(amend)),
        rows_(rows),
        n_(n),
        k_(k),
        group_log2_(choose_group_log2()),
        groups_(ceil_div(n, int64_t{1} << group_log2_)),
        tiles_(ceil_div(n, kTileSize)),
        prunes_(rows * groups_ > 2 * k) {}

  void run(int64_t items, const Threads& threads) const {
    const int64_t item_tiles = rows_ * tiles_;
    const double tile_cost = (Ranking::kScoresRows ? 0.3 : 0.12) * n_ / tiles_;
    const double finish_cost = 100 + 100.0 * k_ + 2.0 * rows_ * (prunes_ ? groups_ : n_);
    const double item_cost = item_tiles * tile_cost + finish_cost;
    if (threads.worth(item_cost) == 1 || items >= 4 * threads.worth(items * item_cost)) {
      threads.for_ranges(items, item_cost, [&](int64_t begin, int64_t end) {
        const Summaries summaries = allocate(1);
        Scratch scratch;
        for (int64_t item = begin; item < end; ++item) {
          summarize(item * item_tiles, (item + 1) * item_tiles, item, summaries);
          finish(item, item, summaries, scratch);
        }
      });
      return;
    }
    // Too few items to go round, so threads share each one.
    const Summaries summaries = allocate(items);
    threads.for_ranges(items * item_tiles, tile_cost,
                       [&](int64_t begin, int64_t end) { summarize(begin, end, 0, summaries); });
    threads.for_ranges(items, finish_cost, [&](int64_t begin, int64_t end) {
      Scratch scratch;
      for (int64_t item = begin; item < end; ++item) finish(item, 0, summaries, scratch);
    });
  }

 private:
  struct Summaries {
    std::unique_ptr<Value[]> maxima;      // [items, rows, groups]
    std::unique_ptr<Partial[]> partials;  // [items, rows, tiles]
  };

  struct Scratch {
    BestKeys<Key> groups, elements;
    std::vector<RowState> states;
  };

  // Balances the groups to rank against the elements to reread.
  int choose_group_log2() const {
    const int bytes_each = Ranking::kScoresRows ? sizeof(Value) / 2 : sizeof(Element);
    return std::clamp((ceil_log2(rows_ * n_ / k_) + 2) / 2, ceil_log2(kMinGroupBytes / bytes_each),
                      ceil_log2(kTileSize));
  }

  Summaries allocate(int64_t items) const {
    return {std::make_unique_for_overwrite<Value[]>(items * rows_ * groups_),
            std::make_unique_for_overwrite<Partial[]>(items * rows_ * tiles_)};
  }

  // Tiles count through all items. `summaries` starts at `first_item`.
  void summarize(int64_t begin, int64_t end, int64_t first_item, const Summaries& summaries) const {
    for (int64_t row = begin / tiles_, tile = begin % tiles_; begin < end; ++begin) {
      const int64_t start = tile * kTileSize, size = std::min<int64_t>(kTileSize, n_ - start);
      const int64_t own_row = row - first_item * rows_;
      const Element* x = ranking_.elements() + row * n_ + start;
      Value* maxima = &summaries.maxima[own_row * groups_ + (start >> group_log2_)];
      if constexpr (Ranking::kScoresRows) {
        summaries.partials[own_row * tiles_ + tile] = float_kernels<Element>().summarize_logits(
            x, size, group_log2_, ranking_.problem.normalize, maxima);
      } else if (prunes_) {
        width_kernels<Element>().group_maxima(x, size, group_log2_, ranking_.order, maxima);
      }
      if (++tile == tiles_) tile = 0, ++row;
    }
  }

  RowState row_state(int64_t row, const Partial* partials) const {
    if constexpr (Ranking::kScoresRows) {
      Partial total{Ranking::kImpossible, 0};
      if (ranking_.problem.normalize) {
        RankOf<Value> best = 0;
        for (int64_t t = 0; t < tiles_; ++t) best = std::max(best, score_rank(partials[t].max));
        total.max = score_of_rank<Value>(best);
        double sum = 0;
        for (const Partial* tile = partials; tile < partials + tiles_; ++tile) {
          if (tile->max != Ranking::kImpossible) sum += tile->sum * std::exp(tile->max - total.max);
        }
        total.sum = sum;
      }
      return ranking_.row_state(ranking_.given(row), total);
    } else {
      return {};
    }
  }

  void finish(int64_t item, int64_t first_item, const Summaries& summaries,
              Scratch& scratch) const {
    const int64_t own_row = (item - first_item) * rows_;
    scratch.states.resize(rows_);
    RowState* states = scratch.states.data();
    for (int64_t row = 0; row < rows_; ++row) {
      states[row] = row_state(item * rows_ + row, &summaries.partials[(own_row + row) * tiles_]);
      Value* maxima = &summaries.maxima[(own_row + row) * groups_];
      if (amend_) amend_(item * rows_ + row, states[row], maxima, group_log2_);
    }
    const auto element_key = [states, ranking = ranking_, n = n_, first_row = item * rows_,
                              x = ranking_.elements() + item * rows_ * n_](int64_t row, int64_t i) {
      const Value value = ranking.value_at(first_row + row, i, x[row * n + i]);
      return Ranking::key(states[row], row, Ranking::visible(states[row], value, i, 0), i);
    };

    if (prunes_) {
      const auto group_key = [states, groups = groups_, group_log2 = group_log2_,
                              maxima = &summaries.maxima[own_row * groups_]](int64_t row,
                                                                             int64_t g) {
        const Value value = Ranking::visible(states[row], maxima[row * groups + g], g, group_log2);
        return Ranking::key(states[row], row, value, g);
      };
      scratch.groups.reset_with(k_, rows_, groups_, group_key);
      const Key* groups = scratch.groups.sorted();
      scratch.elements.reset(k_, groups[k_ - 1].at_end_of_group(group_log2_));
      for (int64_t g = 0; g < k_; ++g) {
        const int64_t row = Ranking::row_of(groups[g]);
        const int64_t begin = int64_t{groups[g].position()} << group_log2_;
        if (scratch.elements.cutoff() > groups[g].moved_to(begin)) break;
        scratch.elements.offer(begin, std::min(n_, begin + (int64_t{1} << group_log2_)),
                               [&](int64_t i) { return element_key(row, i); });
      }
    } else {
      scratch.elements.reset_with(k_, rows_, n_, element_key);
    }
    const Key* best = scratch.elements.sorted();
    for (int64_t i = 0; i < k_; ++i) ranking_.write(item * k_ + i, best[i]);
  }

  const Ranking ranking_;
  const Amend amend_;
  const int64_t rows_, n_, k_;
  const int group_log2_;
  const int64_t groups_, tiles_;
  const bool prunes_;
};

// Rows this short cost less to sort than to prepare a selection for.
constexpr int64_t kShortRow = 16;

template <class Ranking, class Size>
void sort_short_rows(const Ranking ranking, Size n, int64_t begin, int64_t end) {
  const int64_t k = ranking.problem.k;
  for (int64_t row = begin; row < end; ++row) {
    typename Ranking::Key given[kShortRow], sorted[kShortRow];
    for (int64_t i = 0; i < n; ++i)
      given[i] = Ranking::key({}, 0, ranking.value(ranking.elements()[row * n + i]), i);
    sort_by_counting(given, n, sorted);
    for (int64_t i = 0; i < std::min<int64_t>(k, n); ++i) ranking.write(row * k + i, sorted[i]);
  }
}

}  // namespace

void run(const TopK& p, const Threads& threads) {
  if (p.k == 0) return;
  visit_width(p.element_bytes, [&]<class Bits>(Bits) {
    const ValueRanking<Bits> ranking(p);
    if (p.n > kShortRow) return Selection(ranking, 1, p.n, p.k).run(p.rows, threads);
    threads.for_ranges(p.rows, 1 + 0.3 * p.n * p.n, [&](int64_t begin, int64_t end) {
      visit_constant<1, 2, 4, 8>(p.n, [&](auto n) { sort_short_rows(ranking, n, begin, end); });
    });
  });
}

void run(const BeamStep& p, const Threads& threads) {
  if (p.k == 0) return;
  visit_float(p.type, [&]<class T>(T) {
    const int64_t n = p.beams * p.vocab;
    // The batch has no say, so that an item has the same bits in any.
    if (n > kMaxSmallStep || n * p.k > 16 * kMaxSmallStep)
      return Selection(BeamRanking<T>{p}, p.beams, p.vocab, p.k).run(p.items, threads);
    const double cost = kSoftmaxWidth * (5.0 * p.beams + 0.5 * n + p.k * (2 + 0.03 * n));
    threads.for_ranges(ceil_div(p.items, kSoftmaxWidth), cost, [&](int64_t begin, int64_t end) {
      for (int64_t first = begin * kSoftmaxWidth; first < end * kSoftmaxWidth;
           first += kSoftmaxWidth)
        float_kernels<T>().step_small_items(p, first,
                                            std::min<int64_t>(p.items - first, kSoftmaxWidth));
    });
  });
}

void run(const ConstrainedStep& p, const Threads& threads) {
  const BeamStep& step = p.step;
  if (step.k == 0) return;
  const int64_t words = mark_words(step.vocab);
  const auto marks = std::make_unique_for_overwrite<uint32_t[]>(step.items * step.beams * words);
  visit_narrow_float(step.type, [&]<class T>(T) {
    const ConstrainedRanking<T> ranking{{step}, marks.get(), words, p.penalty};
    const auto constrain = [&](int64_t row, const auto& state, float* maxima, int group_log2) {
      constrain_row(
          p, ranking, row, ranking.marks_of(row), [&] { return state.max + state.log_sum; }, maxima,
          group_log2, OneThread{});
    };
    Selection<ConstrainedRanking<T>>(ranking, step.beams, step.vocab, step.k, constrain)
        .run(step.items, threads);
  });
}

}  // namespace jaxops::cpu
