// Softmax of short or strided rows, which go side by side as the columns of a tile.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include "cpu/prefetch.h"
#include "cpu/rows.h"

namespace jaxops::cpu {

// Starts on a cache line, so that no vector straddles two.
template <class Float>
class Scratch {
 public:
  explicit Scratch(int64_t size) : lines_(ceil_div(size, kSoftmaxWidth)) {}
  Float* data() { return reinterpret_cast<Float*>(lines_.data()); }

 private:
  struct alignas(64) Line {
    Float values[kSoftmaxWidth];
  };

  std::vector<Line> lines_;
};

// A row is cut into parts, each a column, if it would overflow the cache or leave most columns
// empty. Columns are numbered [outer, part, inner].
template <class Float>
struct ColumnParts {
  const Softmax& p;
  const int64_t count, size;
  std::vector<ExpSum<Float>> totals;

  explicit ColumnParts(const Softmax& p)
      : p(p),
        count(p.n > (p.rows() < kSoftmaxWidth / 2 ? 512 : 8192) ? ceil_div(p.n, 256) : 1),
        size(ceil_div(p.n, count)),
        totals(count > 1 ? columns() : 0) {}

  int64_t columns() const { return p.rows() * count; }

  // Gives each part of a row the totals of the whole.
  void merge(int64_t row) {
    const int64_t inner = p.inner.value;
    ExpSum<Float>* parts = &totals[row / inner * count * inner + row % inner];
    const bool linear = p.y;
    Float max = -kInfinity<Float>;
    for (int64_t i = 0; i < count; ++i) max = std::fmax(max, parts[i * inner].max);
    const Float base = max == -kInfinity<Float> ? 0 : max,
                rate = std::fabs(p.row<Float>(row).scale);
    double sum = 0;
    for (int64_t i = 0; i < count; ++i) {
      const ExpSum<Float> part = parts[i * inner];
      sum += linear ? part.sum : part.sum * std::exp((part.max - base) * rate);
    }
    for (int64_t i = 0; i < count; ++i) parts[i * inner] = {max, static_cast<Float>(sum)};
  }
};

enum class TilePass { kWhole, kFindTotals, kUseTotals };

template <class T, class Out>
class SoftmaxTiles {
  using Float = Real<T>;

 public:
  explicit SoftmaxTiles(ColumnParts<Float>& parts)
      : p_(parts.p),
        parts_(parts),
        n_(parts.size),
        transposes_(p_.inner.value == 1),
        xs_(tile_size()),
        ys_(p_.y ? tile_size() : 0),
        rows_(transposes_ ? tile_size() : 0),
        kept_(std::make_unique_for_overwrite<bool[]>(tile_size())) {
    std::fill_n(scales_, kSoftmaxWidth, p_.row<Float>(int64_t{0}).scale);
    find_blanks();
  }

  // Columns past the last hold whatever came before, and are not written out.
  void run(int64_t first_column, TilePass pass) {
    width_ = std::min<int64_t>(kSoftmaxWidth, parts_.columns() - first_column);
    find_runs(first_column);
    if (!p_.temperature.is_same_for_all_rows()) {
      for_each_column(
          [&](int c, int64_t row, const Run&) { scales_[c] = p_.row<Float>(row).scale; });
      find_blanks();
    }
    if (masked_) find_kept();
    load(static_cast<const T*>(p_.x), blanks_.x, xs_.data());
    if (p_.y) load(static_cast<const T*>(p_.y), blanks_.y, ys_.data());

    totals_.given = pass == TilePass::kUseTotals;
    for (int c = 0; totals_.given && c < width_; ++c) {
      const ExpSum<Float> total = parts_.totals[first_column + c];
      totals_.max[c] = total.max, totals_.sum[c] = total.sum;
    }
    kernels_.softmax_columns(p_.mode, xs_.data(), p_.y ? ys_.data() : nullptr, n_, scales_,
                             totals_);
    if (pass != TilePass::kFindTotals) return store(static_cast<Out*>(p_.out));
    for (int c = 0; c < width_; ++c)
      parts_.totals[first_column + c] = {totals_.max[c], totals_.sum[c]};
  }

 private:
  // Columns that hold the same positions of neighbouring rows.
  struct Run {
    int64_t row, first;  // of its first column, and that column's first element in the array
    int32_t begin, size;
    int column, width;
  };

  int64_t tile_size() const { return (n_ + kTransposeSlack) * kSoftmaxWidth; }

  void find_runs(int64_t first_column) {
    masked_ = p_.length.data || p_.where.data;
    if (transposes_) {
      runs_[0] = {first_column, first_column * n_, 0, n_, 0, width_};
      run_count_ = 1;
      return;
    }
    const int64_t inner = p_.inner.value;
    auto [piece, into] = p_.inner.divide(first_column);
    int64_t outer = piece / parts_.count, part = piece % parts_.count;
    run_count_ = 0;
    for (int c = 0; c < width_; into = 0) {
      const int32_t begin = part * n_, size = std::min<int64_t>(n_, p_.n - begin);
      const int width = std::min<int64_t>(inner - into, width_ - c);
      runs_[run_count_++] = {
          outer * inner + into, (outer * p_.n + begin) * inner + into, begin, size, c, width};
      masked_ |= size < n_;
      c += width;
      if (++part == parts_.count) part = 0, ++outer;
    }
  }

  template <class Visit>
  void for_each_column(Visit visit) const {
    for (const Run run : std::span(runs_, run_count_)) {
      for (int c = 0; c < run.width; ++c) visit(run.column + c, run.row + c, run);
    }
  }

  void find_blanks() {
    for (int c = 0; c < kSoftmaxWidth; ++c) {
      const SoftmaxBlanks<Float> blanks(p_.mode, scales_[c]);
      blanks_.x[c] = blanks.x, blanks_.y[c] = blanks.y, blanks_.out[c] = blanks.out;
    }
  }

  void find_kept() {
    int32_t lengths[kSoftmaxWidth] = {};
    for (const Run run : std::span(runs_, run_count_)) {
      const auto set_lengths = [&](auto length_at) {
        for (int c = 0; c < run.width; ++c)
          lengths[run.column + c] = smaller(larger(length_at(c), 0) - run.begin, run.size);
      };
      if (!p_.length.data) {
        std::fill_n(lengths + run.column, run.width, run.size);
      } else if (p_.length.axes == 1 && p_.length.strides[0] == 1) {
        // The usual layout, for which the loop vectorises.
        set_lengths([first = p_.length.row<int32_t>(run.row)](int c) { return first[c]; });
      } else {
        set_lengths([&](int c) { return *p_.length.row<int32_t>(run.row + c); });
      }
    }
    bool* __restrict kept = kept_.get();
    for (int32_t j = 0, n = n_; j < n; ++j) {
      for (int c = 0; c < kSoftmaxWidth; ++c) kept[j * kSoftmaxWidth + c] = j < lengths[c];
    }
    if (!p_.where.data) return;
    for_each_column([&, step = p_.where.step](int c, int64_t row, const Run& run) {
      const bool* where = p_.where.row<bool>(row) + run.begin * step;
      for (int32_t j = 0; j < run.size; ++j) kept[j * kSoftmaxWidth + c] &= where[j * step];
    });
  }

  // Calls `visit(first element, place in the tile, count)` on each position of each run.
  template <class Visit>
  void for_each_span(Visit visit) const {
    const int64_t inner = p_.inner.value;
    for (const Run run : std::span(runs_, run_count_)) {
      visit_constant<2, 3, 4>(run.width, [&](auto width) {
        for (int64_t j = 0; j < run.size; ++j)
          visit(run.first + j * inner, j * kSoftmaxWidth + run.column, width);
      });
    }
  }

  template <class Element>
  void fetch_next(const Element* array) const {
    const int64_t size = kSoftmaxWidth * n_;
    prefetch(array + runs_[0].first + size, size);
  }

  void load(const T* from, const Float* blanks, Float* tile) {
    if (transposes_) {
      kernels_.widen_row(from + runs_[0].first, width_ * n_, rows_.data());
      fetch_next(from);
      kernels_.rows_to_columns(rows_.data(), n_, tile);
    } else {
      for_each_span([&](int64_t at, int64_t place, auto count) {
        if (count < kFewColumns) {
          for (int c = 0; c < count; ++c) tile[place + c] = widen(from[at + c]);
          return;
        }
        __builtin_prefetch(from + at + 2 * kSoftmaxWidth);
        __builtin_prefetch(from + at + 5 * kSoftmaxWidth / 2);
        kernels_.widen_row(from + at, count, tile + place);
      });
    }
    if (masked_) kernels_.blank_columns(kept_.get(), n_, blanks, tile);
  }

  void store(Out* to) {
    Float* tile = xs_.data();
    if (masked_) kernels_.blank_columns(kept_.get(), n_, blanks_.out, tile);
    if (transposes_) {
      fetch_next(to);
      kernels_.columns_to_rows(tile, n_, rows_.data());
      return out_kernels_.narrow_row(rows_.data(), width_ * n_, to + runs_[0].first);
    }
    for_each_span([&](int64_t at, int64_t place, auto count) {
      if (count >= kFewColumns) return out_kernels_.narrow_row(tile + place, count, to + at);
      for (int c = 0; c < count; ++c) to[at + c] = narrow<Out>(tile[place + c]);
    });
  }

  // Fewer than this are not worth a call.
  static constexpr int kFewColumns = 8;

  const FloatKernels<T>& kernels_ = float_kernels<T>();
  const FloatKernels<Out>& out_kernels_ = float_kernels<Out>();
  const Softmax& p_;
  ColumnParts<Float>& parts_;
  const int32_t n_;
  const bool transposes_;  // for rows along the last axis, which are never cut
  Scratch<Float> xs_, ys_, rows_;
  std::unique_ptr<bool[]> kept_;
  Float scales_[kSoftmaxWidth];
  struct {
    Float x[kSoftmaxWidth], y[kSoftmaxWidth], out[kSoftmaxWidth];
  } blanks_;
  ColumnTotals<Float> totals_{};
  bool masked_;
  int width_, run_count_;
  Run runs_[kSoftmaxWidth];
};

}  // namespace jaxops::cpu
