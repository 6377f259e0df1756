// Brings rows to the SIMD kernels. Long contiguous rows go one at a time. Short or strided ones go
// side by side, as the columns of a tile. Masks are applied on the way in and out.
#include <algorithm>
#include <memory>

#include "cpu/run.h"
#include "cpu/simd.h"

namespace jaxops::cpu {
namespace {

template <class T, class Out>
class SoftmaxWorker {
  using Float = Real<T>;
  using Row = SoftmaxRowInfo<Float>;

 public:
  SoftmaxWorker(const Softmax& problem, int64_t scratch_size)
      : p_(problem),
        x_(static_cast<const T*>(problem.x)),
        y_(static_cast<const T*>(problem.y)),
        out_(static_cast<Out*>(problem.out)),
        xs_(std::make_unique_for_overwrite<Float[]>(scratch_size)),
        ys_(y_ ? std::make_unique_for_overwrite<Float[]>(scratch_size) : nullptr) {}

  void run_row(int64_t index) {
    const Row row = p_.row<Float>(index);
    const SoftmaxBlanks<Float> blanks(p_.mode, row.scale);
    Out* out = out_ + row.first;
    Float* result = xs_.get();
    if constexpr (std::is_same_v<Out, Float>) result = out;
    const Float* x = staged(x_, row, blanks.x, result);
    const Float* y = y_ ? staged(y_, row, blanks.y, ys_.get()) : nullptr;
    kernels_.softmax_row(p_.mode, x, y, row.length, row.scale, result,
                         std::is_same_v<T, Float> && p_.n <= 1 << 14 ? p_.n : 0);
    if (row.where) blank(row, blanks.out, result);
    if constexpr (!std::is_same_v<Out, Float>) out_kernels_.narrow_row(result, row.length, out);
    std::fill(out + row.length, out + p_.n, narrow<Out>(blanks.out));
  }

  void run_strided_row(int64_t index) {
    const Row row = p_.row<Float>(index);
    const SoftmaxBlanks<Float> blanks(p_.mode, row.scale);
    const auto place = [&](int64_t j) { return row.first + j * p_.inner.value; };
    for (int64_t j = 0; j < p_.n; ++j) {
      xs_[j] = keeps(row, j) ? widen(x_[place(j)]) : blanks.x;
      if (y_) ys_[j] = keeps(row, j) ? widen(y_[place(j)]) : blanks.y;
    }
    kernels_.softmax_row(p_.mode, xs_.get(), ys_.get(), p_.n, row.scale, xs_.get(), 0);
    for (int64_t j = 0; j < p_.n; ++j)
      out_[place(j)] = narrow<Out>(keeps(row, j) ? xs_[j] : blanks.out);
  }

  void run_tile(int64_t first_row) {
    const int width = std::min<int64_t>(kSoftmaxWidth, p_.rows() - first_row);
    const int64_t n = p_.n, inner = p_.inner.value;
    Row rows[kSoftmaxWidth];
    Float scales[kSoftmaxWidth];
    // Spare columns repeat the last one. Most tiles are plain, and need only their first column.
    rows[0] = p_.row<Float>(first_row);
    const bool masked = p_.length.data || p_.where.data;
    const bool adjacent = p_.inner.divide(first_row).remainder + kSoftmaxWidth <= inner;
    for (int c = 0; c < kSoftmaxWidth; ++c) {
      const bool plain = adjacent && !masked && p_.temperature.is_same_for_all_rows();
      if (!plain) rows[c] = p_.row<Float>(first_row + std::min(c, width - 1));
      scales[c] = rows[plain ? 0 : c].scale;
    }
    const auto load = [&](const T* from, Float* to) {
      for (int64_t j = 0; j < n; ++j, from += inner, to += kSoftmaxWidth) {
        if (adjacent) {
          __builtin_prefetch(from + rows[0].first + 2 * kSoftmaxWidth);
          __builtin_prefetch(from + rows[0].first + 5 * kSoftmaxWidth / 2);
          kernels_.widen_row(from + rows[0].first, kSoftmaxWidth, to);
        } else {
          for (int c = 0; c < kSoftmaxWidth; ++c) to[c] = widen(from[rows[c].first]);
        }
      }
    };
    if (masked) find_kept(rows);
    const auto blank_columns = [&](Float SoftmaxBlanks<Float>::* value, Float* tile) {
      if (!masked) return;
      Float blanks[kSoftmaxWidth];
      for (int c = 0; c < kSoftmaxWidth; ++c)
        blanks[c] = SoftmaxBlanks<Float>(p_.mode, scales[c]).*value;
      kernels_.blank_columns(kept_.get(), n, blanks, tile);
    };

    load(x_, xs_.get());
    blank_columns(&SoftmaxBlanks<Float>::x, xs_.get());
    if (y_) load(y_, ys_.get()), blank_columns(&SoftmaxBlanks<Float>::y, ys_.get());
    kernels_.softmax_columns(p_.mode, xs_.get(), ys_.get(), n, scales);
    blank_columns(&SoftmaxBlanks<Float>::out, xs_.get());
    for (int64_t j = 0; j < n; ++j) {
      const Float* from = &xs_[j * kSoftmaxWidth];
      if (adjacent) {
        out_kernels_.narrow_row(from, kSoftmaxWidth, out_ + rows[0].first + j * inner);
      } else {
        for (int c = 0; c < width; ++c) out_[rows[c].first + j * inner] = narrow<Out>(from[c]);
      }
    }
  }

 private:
  bool keeps(const Row& row, int64_t j) const {
    return (j < row.length) & (!row.where || row.where[j * p_.where.step]);
  }

  void find_kept(const Row (&rows)[kSoftmaxWidth]) {
    const int64_t n = p_.n;
    if (!kept_) kept_ = std::make_unique_for_overwrite<bool[]>(n * kSoftmaxWidth);
    int32_t lengths[kSoftmaxWidth];
    for (int c = 0; c < kSoftmaxWidth; ++c) lengths[c] = rows[c].length;
    for (int32_t j = 0; j < n; ++j) {
      bool* __restrict kept = &kept_[j * kSoftmaxWidth];
      if (p_.where.data) {
        for (int c = 0; c < kSoftmaxWidth; ++c) kept[c] = keeps(rows[c], j);
      } else {
        for (int c = 0; c < kSoftmaxWidth; ++c) kept[c] = j < lengths[c];
      }
    }
  }

  // The row as the kernel can take it, through `scratch` only if need be.
  const Float* staged(const T* array, const Row& row, Float blank_value, Float* scratch) const {
    if constexpr (std::is_same_v<T, Float>) {
      if (!row.where) return array + row.first;
    }
    kernels_.widen_row(array + row.first, row.length, scratch);
    if (row.where) blank(row, blank_value, scratch);
    return scratch;
  }

  void blank(const Row& row, Float value, Float* values) const {
    if (p_.where.step) return kernels_.blank_row(row.where, row.length, value, values);
    if (!*row.where) std::fill_n(values, row.length, value);
  }

  const FloatKernels<T>& kernels_ = float_kernels<T>();
  const FloatKernels<Out>& out_kernels_ = float_kernels<Out>();
  const Softmax& p_;
  const T *x_, *y_;
  Out* out_;
  std::unique_ptr<Float[]> xs_, ys_;
  std::unique_ptr<bool[]> kept_;  // of a masked tile
};

template <class T, class Out>
void run_typed(const Softmax& p, const Threads& threads) {
  if (p.inner.value == 1 && p.n >= kSoftmaxWidth) {
    threads.for_ranges(p.outer, 20 + 0.4 * p.n, [&](int64_t begin, int64_t end) {
      SoftmaxWorker<T, Out> worker(p, p.n);
      for (int64_t row = begin; row < end; ++row) worker.run_row(row);
    });
    return;
  }
  // A tile that is mostly spare columns wastes time, and for a long axis a great deal of memory.
  if (p.rows() < kSoftmaxWidth / 4 || p.n > 1 << 20) {
    threads.for_ranges(p.rows(), 2.0 * p.n, [&](int64_t begin, int64_t end) {
      SoftmaxWorker<T, Out> worker(p, p.n);
      for (int64_t row = begin; row < end; ++row) worker.run_strided_row(row);
    });
    return;
  }
  const int64_t tile_size = p.n * kSoftmaxWidth;
  threads.for_ranges(ceil_div(p.rows(), kSoftmaxWidth), 100.0 + tile_size,
                     [&](int64_t begin, int64_t end) {
                       SoftmaxWorker<T, Out> worker(p, tile_size);
                       for (int64_t tile = begin; tile < end; ++tile)
                         worker.run_tile(tile * kSoftmaxWidth);
                     });
}

}  // namespace

void run(const Softmax& p, const Threads& threads) {
  if (p.n == 0) return;
  visit_float(p.type, [&]<class T>(T) {
    visit_softmax_out<T>(p.out_type, [&]<class Out>(Out) { run_typed<T, Out>(p, threads); });
  });
}

}  // namespace jaxops::cpu
