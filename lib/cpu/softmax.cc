// Brings rows to the SIMD kernels: long ones one at a time, and the others in tiles. Masks are
// applied on the way in and out.
#include <algorithm>
#include <memory>

#include "cpu/run.h"
#include "cpu/softmax_tiles.h"

namespace jaxops::cpu {
namespace {

template <class T, class Out>
class SoftmaxRows {
  using Float = Real<T>;
  using Row = SoftmaxRowInfo<Float>;

 public:
  explicit SoftmaxRows(const Softmax& problem)
      : p_(problem),
        x_(static_cast<const T*>(problem.x)),
        y_(static_cast<const T*>(problem.y)),
        out_(static_cast<Out*>(problem.out)),
        xs_(std::make_unique_for_overwrite<Float[]>(problem.n)),
        ys_(y_ ? std::make_unique_for_overwrite<Float[]>(problem.n) : nullptr) {}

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

 private:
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
};

template <class T, class Out>
void run_typed(const Softmax& p, const Threads& threads) {
  if (p.inner.value == 1 && (p.n >= (p.y ? 1 : 2) * kSoftmaxWidth || p.outer < kSoftmaxWidth / 4)) {
    threads.for_ranges(p.outer, 20 + 0.4 * p.n, [&](int64_t begin, int64_t end) {
      SoftmaxRows<T, Out> worker(p);
      for (int64_t row = begin; row < end; ++row) worker.run_row(row);
    });
    return;
  }
  ColumnParts<Real<T>> parts(p);
  const auto run_tiles = [&](TilePass pass) {
    threads.for_ranges(ceil_div(parts.columns(), kSoftmaxWidth),
                       60 + 0.6 * parts.size * kSoftmaxWidth, [&](int64_t begin, int64_t end) {
                         SoftmaxTiles<T, Out> tiles(parts);
                         for (int64_t tile = begin; tile < end; ++tile)
                           tiles.run(tile * kSoftmaxWidth, pass);
                       });
  };
  if (parts.count == 1) return run_tiles(TilePass::kWhole);
  run_tiles(TilePass::kFindTotals);
  threads.for_ranges(p.rows(), 8.0 * parts.count, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) parts.merge(row);
  });
  run_tiles(TilePass::kUseTotals);
}

}  // namespace

void run(const Softmax& p, const Threads& threads) {
  if (p.rows() * p.n == 0) return;
  visit_float(p.type, [&]<class T>(T) {
    visit_softmax_out<T>(p.out_type, [&]<class Out>(Out) { run_typed<T, Out>(p, threads); });
  });
}

}  // namespace jaxops::cpu
