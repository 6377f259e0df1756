// The softmax family's problem, and its arithmetic on one element or one SIMD vector.
#pragma once

#include <cfloat>

#include "core/broadcast.h"
#include "core/element.h"

namespace jaxops {

// The derivatives are linear in `x`, and read the forward result `y`. Softmax's is its own
// transpose.
enum class SoftmaxMode { kSoftmax, kLogSoftmax, kTangent, kLogTangent, kLogCotangent };

// Kernels count a little past a row's end in int32.
constexpr int64_t kMaxSoftmaxRow = INT32_MAX - (1 << 20);

// What differs from row to row.
template <class Float>
struct SoftmaxRowInfo {
  int64_t first;  // its elements are `inner` apart
  int32_t length;
  const bool* where;  // null if it has no mask
  Float scale;        // 1 / temperature, negated for softmin
};

// `temperature` may be null.
template <class Float>
JAXOPS_INLINE Float softmax_scale(bool negate, const Float* temperature) {
  const Float sign = negate ? -1 : 1;
  return temperature ? sign / *temperature : sign;
}

struct Softmax {
  const void* x;  // [outer, n, inner]
  const void* y;  // same shape and type; null for the forward modes
  void* out;      // same shape
  int64_t outer, n;
  AnyDivisor inner;
  FloatType type, out_type;  // the same, or float32 and a 16-bit type
  SoftmaxMode mode;
  bool negate;
  Broadcast temperature, length, where;  // Real of the type, int32, bool

  JAXOPS_INLINE int64_t rows() const { return outer * inner.value; }

  template <class Index>
  JAXOPS_INLINE int64_t first_of_row(Index index) const {
    return index * n - (inner.value > 1 ? inner.divide(index).remainder * (n - 1) : 0);
  }

  // Kernels for the last axis say so, and skip a division.
  template <class Float, bool kLastAxis = false, class Index>
  JAXOPS_INLINE SoftmaxRowInfo<Float> row(Index index) const {
    SoftmaxRowInfo<Float> row{
        kLastAxis ? index * n : first_of_row(index), static_cast<int32_t>(n), nullptr,
        softmax_scale(negate, temperature.data ? temperature.row<Float>(index) : nullptr)};
    if (length.data) row.length = smaller(larger(*length.row<int32_t>(index), 0), row.length);
    if (where.data) row.where = where.row<bool>(index);
    return row;
  }
};

// Calls `visit` with a value of the result's type, for an input of type T.
template <class T, class Visit>
JAXOPS_INLINE void visit_softmax_out(FloatType out_type, Visit visit) {
  if constexpr (std::is_same_v<T, float>) {
    if (out_type == FloatType::kFloat16) return visit(Float16{});
    if (out_type == FloatType::kBFloat16) return visit(BFloat16{});
  } else if constexpr (sizeof(T) == 2) {
    if (out_type == FloatType::kFloat32) return visit(float{});
  }
  visit(T{});
}

// A masked position is read as these, which add nothing to its row, and written as `out`.
template <class Float>
struct SoftmaxBlanks {
  Float x, y, out;

  JAXOPS_INLINE SoftmaxBlanks(SoftmaxMode mode, Float scale)
      : x(mode >= SoftmaxMode::kTangent ? 0 : std::copysign(kInfinity<Float>, -scale)),
        y(0),
        out(mode == SoftmaxMode::kLogSoftmax ? -kInfinity<Float> : 0) {}
};

// `Math` gives the value type V and its fma, exp2, log and select. A row takes three passes: the
// maximum of signed(x), the sum of term(x), and result(x).
template <class Math>
struct SoftmaxForward {
  using V = typename Math::Value;
  using Float = typename Math::Float;

  V sign, rate, rate2;
  V minus_max, factor;

  JAXOPS_INLINE explicit SoftmaxForward(V scale)
      : sign(Math::copysign(V(1), scale)),
        rate(nonzero(sign * scale)),
        rate2(rate * kLog2e<Float>) {}

  // At an infinite temperature, a masked position's -inf times 0 would be NaN.
  JAXOPS_INLINE static V nonzero(V rate) {
    const V least(static_cast<Float>(sizeof(Float) == 4 ? FLT_MIN : DBL_MIN));
    return Math::select(rate < least, least, rate);
  }

  JAXOPS_INLINE V with_sign(V x) const { return x * sign; }

  // A part that is all -inf then sums to 0, not NaN.
  JAXOPS_INLINE void set_max(V max) {
    minus_max = Math::select(max == V(-kInfinity<Float>), V(0), -max);
  }

  // The maximum is subtracted before scaling, so that large inputs lose nothing.
  JAXOPS_INLINE V term(V x) const { return Math::exp2(Math::fma(x, sign, minus_max) * rate2); }

  // The sum of a part that had its own maximum.
  JAXOPS_INLINE V rescaled(V max, V sum) const {
    return sum * Math::exp2((max + minus_max) * rate2);
  }

  JAXOPS_INLINE void set_sum(V sum, bool log) {
    factor = log ? -Math::log(sum) : Math::reciprocal(sum);
  }

  JAXOPS_INLINE V result(V x, bool log) const {
    return log ? Math::fma(Math::fma(x, sign, minus_max), rate, factor) : term(x) * factor;
  }
};

// Two passes: the sum of term(x, y), and result(x, y).
template <class Math>
struct SoftmaxLinear {
  using V = typename Math::Value;

  V scale, sum;

  JAXOPS_INLINE static V probability(V log) {
    return Math::exp2(log * kLog2e<typename Math::Float>);
  }

  JAXOPS_INLINE static V term(V x, V y, SoftmaxMode mode) {
    if (mode == SoftmaxMode::kLogCotangent) return x;
    return x * (mode == SoftmaxMode::kTangent ? y : probability(y));
  }

  JAXOPS_INLINE V result(V x, V y, SoftmaxMode mode) const {
    if (mode == SoftmaxMode::kTangent) return scale * y * (x - sum);
    return scale * (x - (mode == SoftmaxMode::kLogTangent ? sum : probability(y) * sum));
  }
};

}  // namespace jaxops
