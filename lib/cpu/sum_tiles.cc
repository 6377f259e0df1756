// The transpose of expand. It sees the tiled array as blocks: a row of the small array, several
// times over.
#include <array>

#include "core/divisor.h"
#include "cpu/rows.h"
#include "cpu/run.h"

namespace jaxops::cpu {
namespace {

using Walk = AxisWalk<AnyDivisor, int64_t>;

struct Blocks {
  Tiling outer;
  // Blocks come in runs whose rows follow one another in the small array.
  int64_t width, times, run;

  explicit Blocks(const Tiling& tiling)
      : outer(tiling),
        width(outer.take_inner(false)),
        times(outer.take_inner(true)),
        run(outer.take_inner(false)) {}
};

constexpr int64_t kStaged = 4096, kLanes = 4;
// Threads take whole rows of up to this many elements, or parts of this size.
constexpr int64_t kGrain = 64;

// The total of `count` vectors of kLanes values, which start `stride` apart.
template <class Float>
JAXOPS_INLINE std::array<Float, kLanes> sum_vectors(const Float* first, int64_t stride,
                                                    int64_t count) {
  typedef Float Vector __attribute__((vector_size(kLanes * sizeof(Float))));
  Vector total{}, each;
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i)
    memcpy(&each, first + i * stride, sizeof(each)), total += each;
  return bit_cast<std::array<Float, kLanes>>(total);
}

// Sets each of `rows` rows of `sums` to the total of `copies` consecutive rows of `blocks`. Both
// need kLanes of slack at their ends.
template <class Float>
void fold_blocks(const Float* blocks, int64_t rows, int64_t width, int64_t copies, Float* sums) {
  visit_constant<2, 3, 4>(copies, [=](auto times) {
    if (width == 1) {
      const int64_t vectors = times < 8 ? 0 : times / kLanes;
      for (int64_t row = 0; row < rows; ++row) {
        const Float* block = blocks + row * times;
        Float total = 0;
        if (vectors) {
          for (const Float lane : sum_vectors(block, kLanes, vectors)) total += lane;
        }
        for (int64_t t = vectors * kLanes; t < times; ++t) total += block[t];
        sums[row] = total;
      }
      return;
    }
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < width; column += kLanes) {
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
  // Calls `visit(first block, column in its row, count, sums)` on each run's part of some results.
  template <class Visit>
  void for_each_run(int64_t first, int64_t size, Real<T>* sums, Visit visit) const {
    const int64_t width = blocks_.width;
    for (const int64_t end = first + size; first < end;) {
      const int64_t into = first % run_size_, count = std::min(run_size_ - into, end - first);
      const T* run = static_cast<const T*>(p_.tiled) + runs_.offset(first / run_size_);
      visit(run + into / width * width * blocks_.times, into % width, count, sums);
      first += count, sums += count;
    }
  }

  void write(int64_t begin, int64_t end) const {
    const int64_t width = blocks_.width, times = blocks_.times;
    T* out = static_cast<T*>(p_.out);
    const bool is_short =
        copies_ && times > 1 && times < 256 && (width <= 16 || (width < kGrain && times <= 4));
    if (!is_short) {
      return write_sums(out, begin, end, [&](int64_t first, int64_t size, Real<T>* sums) {
        for_each_run(first, size, sums, [&](auto... part) { add_blocks(part...); });
      });
    }
    Real<T> sums[kStaged / 2 + kLanes];
    for (const int64_t step = kStaged / (width * times) * width; begin < end; begin += step) {
      const int64_t size = std::min(step, end - begin);
      for_each_run(begin, size, sums, [&](const T* first, int64_t, int64_t count, Real<T>* to) {
        sum_short_blocks(first, count, to);
      });
      kernels_.narrow_row(sums, size, out + begin);
    }
  }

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
    if constexpr (std::is_same_v<T, Real<T>>) {
      // A lone copy is read in place, with its last block as the slack.
      const int64_t lead = copies_ == 1 ? count - width : 0;
      fold_blocks(first, lead / width, width, times, sums);
      first += lead * times, sums += lead, count -= lead;
    }
    Real<T> staged[kStaged + kLanes];
    const int64_t size = count * times;
    std::fill_n(staged + size, kLanes, 0);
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
