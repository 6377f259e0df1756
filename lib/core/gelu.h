// The GELU problem, and its arithmetic on one element or one SIMD vector.
//
// With a = |x| and Q(a) the gate at -a, gelu(x) = max(x, 0) - a Q(a). Q is small and is computed
// to a small relative error, so nothing cancels in the negative tail.
#pragma once

#include "core/broadcast.h"
#include "core/element.h"

namespace jaxops {

struct Gelu {
  const void* x;        // [rows, n]
  const void* tangent;  // the same, to be multiplied by the slope; null for the value
  Broadcast bias;       // of x's type, with a step of 1
  void* out;
  int64_t rows, n;
  FloatType type;
  bool approximate;
};

// `Math` gives the value type V and its operations. T is the type that the result is stored in.
template <class Math, class T, bool kApproximate>
class GeluTail {
  using V = typename Math::Value;
  using Float = Real<T>;
  // Q is 0 from here on, and infinities stay out of the arithmetic.
  static constexpr Float kLimit = sizeof(T) == 8 ? 40 : 17;
  // Q is kept 2^kLift times too large, so that it underflows no sooner than a Q does.
  static constexpr int kLift = sizeof(T) == 2 ? 24 : kApproximate ? 4 : 0;
  static constexpr Float kDrop = Float{1} / (1 << kLift);

 public:
  JAXOPS_INLINE explicit GeluTail(V x) : x_(x), a_(Math::min(Math::abs(x), V(kLimit))) {
    const V square = a_ * a_;
    if constexpr (kApproximate) {
      // Q = sigmoid(-u), where u = a (linear + cubic a^2).
      constexpr Float kLinear = 1.5957691216057308, kCubic = kLinear * 0.044715;
      const V rate = Math::fma(square, V(-kCubic * kLog2e<Float>), V(-kLinear * kLog2e<Float>));
      const V odds = Math::exp2(Math::fma(a_, rate, V(kLift)));
      const V rest = Math::reciprocal(Math::fma(odds, V(kDrop), V(1)));
      decay_ = odds;
      ratio_ = rest;
      density_ = odds * rest * rest * Math::fma(square, V(3 * kCubic), V(kLinear));
    } else {
      const V bell = Math::exp2(Math::fma(square, V(-kLog2e<Float> / 2), V(kLift)));
      density_ = bell * Float(0.3989422804014327);
      if constexpr (sizeof(T) == 8) {
        decay_ = Math::erfc(a_ * 0.7071067811865476);
        ratio_ = V(0.5);
      } else {
        decay_ = bell;
        ratio_ = tail_over_bell();
      }
    }
  }

  JAXOPS_INLINE V value() const {
    const V positive = Math::positive_part(x_);
    if constexpr (kLift == 0) return Math::fma(-a_ * ratio_, decay_, positive);
    return Math::fma(a_ * decay_ * ratio_, V(-kDrop), positive);
  }

  JAXOPS_INLINE V slope() const {
    const V at_minus_a = Math::fma(-a_, density_, decay_ * ratio_) * kDrop;
    return Math::select(x_ < V(0), at_minus_a, Math::select(x_ >= V(0), V(1) - at_minus_a, x_));
  }

 private:
  // Minimax fits of Q(a) exp(a^2 / 2). The relative error is 1.4e-7 up to 3 and 7e-6 beyond for
  // float32, and 1.6e-4 up to 5.7 and 1.3e-3 beyond for the 16-bit types.
  JAXOPS_INLINE V tail_over_bell() const {
    const V t = Math::reciprocal(a_ + (sizeof(T) == 4 ? 3.875f : 3.375f));
    const auto horner = [&](float highest, auto... rest) JAXOPS_INLINED {
      V sum(highest);
      ((sum = Math::fma(sum, t, V(rest))), ...);
      return sum * t;
    };
    if constexpr (sizeof(T) == 2)
      return horner(29.1233635f, 0.676091135f, 1.61596048f, 0.39203468f);
    return horner(-1012.84692f, 850.22406f, -118.651382f, 41.911377f, 3.8218565f, 1.61638784f,
                  0.397806972f);
  }

  // Q is decay * ratio, and the density is its slope, negated.
  V x_, a_, decay_, ratio_, density_;
};

}  // namespace jaxops
