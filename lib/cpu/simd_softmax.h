// The softmax family on unmasked values in the type of the arithmetic.
#pragma once

#include "core/softmax.h"
#include "cpu/simd.h"
#include "cpu/simd_pack.h"

namespace jaxops::cpu {
namespace {

template <class Float>
using SoftmaxMath = SimdMath<Float, smaller<int>(4, kSoftmaxWidth / Batch<Float>::size)>;

// Sums in two levels, or the small terms of a long row would be rounded away.
template <class V>
struct LongSum {
  V earlier = 0, recent = 0;
  uint32_t count = 0;

  JAXOPS_INLINE void add(const V& term) {
    recent = recent + term;
    if (++count % 128 == 0) [[unlikely]]
      earlier = earlier + recent, recent = 0;
  }

  JAXOPS_INLINE V total() const { return earlier + recent; }
};

// `steps(visit)` calls visit(x, y, out) with pointers to each step's values. `across` finishes a
// reduction over the steps. The slowest pass fetches what is `ahead`, where the next row is.
template <SoftmaxMode kMode, class Math, class Steps, class Across>
JAXOPS_INLINE void normalize(typename Math::Value scale, Steps steps, Across across,
                             int64_t ahead) {
  using V = typename Math::Value;
  using Float = typename Math::Float;
  LongSum<V> sum;
  if constexpr (kMode >= SoftmaxMode::kTangent) {
    SoftmaxLinear<Math> row{scale};
    steps([&](auto x, auto y, auto out) JAXOPS_INLINED {
      prefetch(out, V::kSize);
      sum.add(row.term(V::load(x), V::load(y), kMode));
    });
    row.sum = across(sum.total(), false);
    steps([&](auto x, auto y, auto out) JAXOPS_INLINED {
      prefetch(x + ahead, V::kSize), prefetch(y + ahead, V::kSize);
      row.result(V::load(x), V::load(y), kMode).store(out);
    });
  } else {
    constexpr bool kLog = kMode == SoftmaxMode::kLogSoftmax;
    SoftmaxForward<Math> row(scale);
    V max(-kInfinity<Float>);
    steps([&](auto x, auto, auto)
              JAXOPS_INLINED { max = Math::max(max, row.with_sign(V::load(x))); });
    row.set_max(across(max, true));
    steps([&](auto x, auto, auto out) JAXOPS_INLINED {
      prefetch(x + ahead, V::kSize), prefetch(out + ahead, V::kSize);
      const V term = row.term(V::load(x));
      if (!kLog) term.store(out);
      sum.add(term);
    });
    row.set_sum(across(sum.total(), false), kLog);
    steps([&](auto x, auto, auto out) JAXOPS_INLINED {
      (kLog ? row.result(V::load(x), true) : V::load(out) * row.factor).store(out);
    });
  }
}

template <class Math, class Steps, class Across>
JAXOPS_INLINE void normalize(SoftmaxMode mode, typename Math::Value scale, Steps steps,
                             Across across, int64_t ahead) {
  using enum SoftmaxMode;
  if (mode == kSoftmax) normalize<kSoftmax, Math>(scale, steps, across, ahead);
  if (mode == kLogSoftmax) normalize<kLogSoftmax, Math>(scale, steps, across, ahead);
  if (mode == kTangent) normalize<kTangent, Math>(scale, steps, across, ahead);
  if (mode == kLogTangent) normalize<kLogTangent, Math>(scale, steps, across, ahead);
  if (mode == kLogCotangent) normalize<kLogCotangent, Math>(scale, steps, across, ahead);
}

template <class Float>
[[gnu::flatten]] void softmax_row(SoftmaxMode mode, const Float* x, const Float* y, int64_t n,
                                  Float scale, Float* out, int64_t ahead) {
  using Math = SoftmaxMath<Float>;
  using V = typename Math::Value;
  const int64_t whole = n / V::kSize * V::kSize, rest = n - whole;
  const SoftmaxBlanks<Float> blanks(mode, scale);
  if (!y) y = x;
  alignas(64) Float last_x[V::kSize], last_y[V::kSize];
  const auto for_each_of_rest = [&](auto visit) JAXOPS_INLINED {
    constexpr int64_t kLanes = Batch<Float>::size;
    for (int64_t i = 0; rest && i < V::kSize; i += kLanes)
      visit(i, smaller(larger<int64_t>(rest - i, 0), kLanes));
  };
  for_each_of_rest([&](int64_t i, int64_t count) JAXOPS_INLINED {
    load_first(x + whole + i, count, blanks.x).store_aligned(last_x + i);
    if (mode >= SoftmaxMode::kTangent)
      load_first(y + whole + i, count, blanks.y).store_aligned(last_y + i);
  });

  const auto steps = [&](auto visit) JAXOPS_INLINED {
    for (int64_t i = 0; i < whole; i += V::kSize) visit(x + i, y + i, out + i);
    if (rest) visit(last_x, last_y, last_x);
  };
  const auto across = [](const V& lanes, bool highest) {
    Batch<Float> total = lanes.part[0];
    for (size_t i = 1; i < sizeof(V) / sizeof(total); ++i)
      total = highest ? xsimd::max(total, lanes.part[i]) : total + lanes.part[i];
    return V(highest ? highest_lane(total) : xsimd::reduce_add(total));
  };
  normalize<Math>(mode, V(scale), steps, across, ahead);
  for_each_of_rest([&](int64_t i, int64_t count)
                       JAXOPS_INLINED { store_first(out + whole + i, count, last_x + i); });
}

template <class Float>
[[gnu::flatten]] void softmax_columns(SoftmaxMode mode, Float* x, const Float* y, int64_t n,
                                      const Float* scales, ColumnTotals<Float>& totals) {
  using Math = SoftmaxMath<Float>;
  using V = typename Math::Value;
  if (!y) y = x;
  for (int column = 0; column < kSoftmaxWidth; column += V::kSize) {
    const auto steps = [&](auto visit) JAXOPS_INLINED {
      for (int64_t i = column; i < n * kSoftmaxWidth; i += kSoftmaxWidth)
        visit(x + i, y + i, x + i);
    };
    const auto across = [&](const V& own, bool highest) JAXOPS_INLINED {
      Float* total = (highest ? totals.max : totals.sum) + column;
      if (!totals.given) own.store(total);
      return V::load(total);
    };
    normalize<Math>(mode, V::load(scales + column), steps, across, 0);
  }
}

// On the bits, so that loops over it vectorise.
template <class Float>
JAXOPS_INLINE Float kept_or(const bool& keeps, Float value, Float blank) {
  using Bits = RankOf<Float>;
  const Bits kept = -Bits{reinterpret_cast<const uint8_t&>(keeps)};
  return bit_cast<Float>((bit_cast<Bits>(value) & kept) | (bit_cast<Bits>(blank) & ~kept));
}

template <class Float>
void blank_row(const bool* where, int64_t n, Float blank, Float* __restrict values) {
  for (int64_t i = 0; i < n; ++i) values[i] = kept_or(where[i], values[i], blank);
}

template <class Float>
void blank_columns(const bool* where, int64_t n, const Float* blanks, Float* __restrict tile) {
  for (int64_t first = 0; first < n * kSoftmaxWidth; first += kSoftmaxWidth) {
    for (int c = 0; c < kSoftmaxWidth; ++c)
      tile[first + c] = kept_or(where[first + c], tile[first + c], blanks[c]);
  }
}

}  // namespace
}  // namespace jaxops::cpu
