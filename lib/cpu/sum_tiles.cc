// The transpose of expand.
#include <array>

#include "cpu/rows.h"
#include "cpu/run.h"
#include "cpu/tiled_blocks.h"

namespace jaxops::cpu {
namespace {

// So that the results of two or more copies are one piece for `write_sums`.
constexpr int64_t kStaged = 2 * kSumsPiece;
// Threads take whole rows of up to this many elements, or parts of this size.
constexpr int64_t kGrain = 64;

// The total of `count` vectors of kSumsSlack values, which start `stride` apart.
template <class Float>
JAXOPS_INLINE std::array<Float, kSumsSlack> sum_vectors(const Float* first, int64_t stride,
                                                        int64_t count) {
  typedef Float Vector __attribute__((vector_size(kSumsSlack * sizeof(Float))));
  Vector total{}, each;
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i)
    memcpy(&each, first + i * stride, sizeof(each)), total += each;
  return bit_cast<std::array<Float, kSumsSlack>>(total);
}

// Sets each of `rows` rows of `sums` to the total of `copies` consecutive rows of `blocks`. Both
// need slack at their ends.
template <class Float>
void fold_blocks(const Float* blocks, int64_t rows, int64_t width, int64_t copies, Float* sums) {
  visit_constant<2, 3, 4>(copies, [=](auto times) {
    if (width == 1) {
      const int64_t vectors = times < 8 ? 0 : times / kSumsSlack;
      for (int64_t row = 0; row < rows; ++row) {
        const Float* block = blocks + row * times;
        Float total = 0;
        if (vectors) {
          for (const Float lane : sum_vectors(block, kSumsSlack, vectors)) total += lane;
        }
        for (int64_t t = vectors * kSumsSlack; t < times; ++t) total += block[t];
        sums[row] = total;
      }
      return;
    }
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < width; column += kSumsSlack) {
        const auto totals = sum_vectors(blocks + row * times * width + column, width, times);
        memcpy(sums + row * width + column, &totals, sizeof(totals));
      }
    }
  });
}

template <class T>
class TileSums {
 public:
  explicit TileSums(const SumTiles& p)
      : p_(p),
        kernels_(float_kernels<T>()),
        blocks_(p.tiling),
        run_size_(blocks_.run * blocks_.width),
        copies_(p.tiling.size() ? blocks_.outer.size(true) : 0),
        runs_(Walk::to_tiled(blocks_.outer, false, run_size_ * blocks_.times)),
        repeats_(Walk::to_tiled(blocks_.outer, true, run_size_ * blocks_.times)) {}

  void run(const Threads& threads) const {
    const int64_t grain = std::min<int64_t>(blocks_.width, kGrain), size = p_.tiling.size(false);
    threads.for_ranges(
        ceil_div(size, grain), grain * (0.5 + 0.2 * copies_ * blocks_.times),
        [&](int64_t begin, int64_t end) { write(begin * grain, std::min(end * grain, size)); });
  }

 private:
  void write(int64_t begin, int64_t end) const {
    const int64_t width = blocks_.width, times = blocks_.times;
    const bool is_short =
        times > 1 && times < 256 && (width <= 16 || (width < kGrain && times <= 4));
    const int64_t step = is_short ? kStaged / (width * times) * width : end - begin;
    const auto add = [&](int64_t first, int64_t size, Real<T>* sums) {
      for (const int64_t stop = first + size; first < stop;) {
        const int64_t into = first % run_size_, count = std::min(run_size_ - into, stop - first);
        const T* block = static_cast<const T*>(p_.tiled) + runs_.offset(first / run_size_) +
                         into / width * width * times;
        is_short ? sum_short_blocks(block, count, sums)
                 : add_blocks(block, into % width, count, sums);
        first += count, sums += count;
      }
    };
    for (; begin < end; begin += step)
      write_sums(static_cast<T*>(p_.out), begin, std::min(begin + step, end), add);
  }

  // For `count` results in one run, from `first_column` of the first block's row.
  void add_blocks(const T* first, int64_t first_column, int64_t count, Real<T>* sums) const {
    const int64_t width = blocks_.width, times = blocks_.times;
    for (int64_t copy = 0; copy < copies_; ++copy) {
      const T* block = first + repeats_.offset(copy);
      for (int64_t done = 0, column = first_column; done < count;
           block += width * times, column = 0) {
        const int64_t columns = std::min(width - column, count - done);
        add_rows(kernels_, block + column, columns, width, times, sums + done);
        done += columns;
      }
    }
  }

  // For whole rows that are not worth a call each. The run's copies are added up first.
  void sum_short_blocks(const T* first, int64_t count, Real<T>* sums) const {
    const int64_t width = blocks_.width, times = blocks_.times;
    if (copies_ == 0) return;
    if constexpr (std::is_same_v<T, Real<T>>) {
      // A lone copy is read in place, with its last block as the slack.
      const int64_t lead = copies_ == 1 ? count - width : 0;
      fold_blocks(first, lead / width, width, times, sums);
      first += lead * times, sums += lead, count -= lead;
    }
    Real<T> staged[kStaged + kSumsSlack];
    const int64_t size = count * times;
    std::fill_n(staged + size, kSumsSlack, 0);
    kernels_.widen_row(first, size, staged);
    for (int64_t copy = 1; copy < copies_; ++copy)
      kernels_.accumulate(first + repeats_.offset(copy), size, staged);
    fold_blocks(staged, count / width, width, times, sums);
  }

  const SumTiles& p_;
  const FloatKernels<T>& kernels_;
  const Blocks blocks_;
  const int64_t run_size_, copies_;
  const Walk runs_, repeats_;
};

}  // namespace

void run(const SumTiles& p, const Threads& threads) {
  if (p.tiling.size(false) == 0) return;
  visit_float(p.type, [&]<class T>(T) { TileSums<T>(p).run(threads); });
}

}  // namespace jaxops::cpu
