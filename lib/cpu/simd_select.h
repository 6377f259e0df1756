// The one pass over its input that selection makes.
#pragma once

#include "cpu/simd.h"
#include "cpu/simd_math.h"

namespace jaxops::cpu {
namespace {

template <class Bits>
void group_maxima(const Bits* x, int64_t n, int group_log2, TotalOrder<Bits> order,
                  RankOf<Bits>* maxima) {
  // Every instruction set has a signed maximum, so ranks are compared with their top bit flipped.
  using Signed = std::make_signed_t<Bits>;
  using Ints = Batch<Signed>;
  constexpr Bits kSign = Bits{1} << (8 * sizeof(Bits) - 1);
  const Ints flip_if_negative(static_cast<Signed>(order.flip_if_negative >> order.kPadding));
  const Ints flip(static_cast<Signed>(order.flip >> order.kPadding ^ kSign));
  const auto ranks_at = [&](int64_t i) {
    const Ints bits = Ints::load_unaligned(reinterpret_cast<const Signed*>(x + i));
    return bits ^ (xsimd::bitwise_cast(bits < Ints(0)) & flip_if_negative) ^ flip;
  };

  const int64_t group = int64_t{1} << group_log2;
  int64_t begin = 0;
  for (; begin + group <= n; begin += group) {
    Ints best = ranks_at(begin);
    for (int64_t i = Ints::size; i < group; i += Ints::size) {
      best = xsimd::max(best, ranks_at(begin + i));
    }
    const Bits highest = static_cast<Bits>(highest_lane(best)) ^ kSign;
    *maxima++ = RankOf<Bits>{highest} << order.kPadding;
  }
  if (begin == n) return;
  RankOf<Bits> best = 0;
  for (int64_t i = begin; i < n; ++i) best = larger(best, order.rank(x[i]));
  *maxima = best;
}

// Arithmetic bounds this pass, so it also fetches what the next tile will read.
template <class Float, class T>
Float sum_exponentials(const Float* x, int64_t n, Float max, const T* next) {
  using Floats = Batch<Float>;
  // One polynomial at a time would wait on its own latency.
  constexpr int kChains = 4, kStep = kChains * Floats::size;
  Floats sums[kChains] = {Floats(0), Floats(0), Floats(0), Floats(0)};
  for (int64_t i = 0; i < n; i += kStep) {
    prefetch(next + i, kStep);
    for (int c = 0; c < kChains; ++c) {
      sums[c] = add_exp(sums[c], Floats::load_unaligned(x + i + c * Floats::size) - max);
    }
  }
  return xsimd::reduce_add(sums[0] + sums[1] + (sums[2] + sums[3]));
}

template <class T>
ExpSum<Real<T>> summarize_logits(const T* logits, int64_t n, int group_log2, bool sums,
                                 Real<T>* maxima) {
  using Float = Real<T>;
  using Floats = Batch<Float>;
  const int64_t group = int64_t{1} << group_log2;
  const int64_t padded = round_up(n, larger<int64_t>(group, 4 * Floats::size));
  alignas(64) Float widened[kTileSize];
  const Float* x = widened;
  if (std::is_same_v<T, Float> && padded == n) {
    x = reinterpret_cast<const Float*>(logits);
  } else {
    widen_row(logits, n, widened);
    for (int64_t i = n; i < padded; ++i) widened[i] = -kInfinity<Float>;
  }

  // A vector maximum may drop a NaN. A sum does not, and costs less than testing each element.
  Floats tile_best(-kInfinity<Float>), total(0);
  for (int64_t begin = 0; begin < n; begin += group) {
    Floats best(-kInfinity<Float>), sum(0);
    for (int64_t i = begin; i < begin + group; i += 2 * Floats::size) {
      const Floats a = Floats::load_unaligned(x + i),
                   b = Floats::load_unaligned(x + i + Floats::size);
      best = xsimd::max(best, xsimd::max(a, b));
      sum += a + b;
    }
    maxima[begin >> group_log2] = highest_lane(best);
    tile_best = xsimd::max(tile_best, best);
    total += sum;
  }
  Float max = highest_lane(tile_best);
  if (xsimd::any(xsimd::isnan(total))) {
    for (int64_t i = 0; i < n; ++i) {
      if (x[i] != x[i]) max = maxima[i >> group_log2] = NAN;
    }
  }
  // An infinite or NaN maximum makes the sum NaN, as it does in jax.nn.
  if (!sums || max - max != 0) return {max, NAN};
  return {max, sum_exponentials(x, padded, max, logits + n)};
}

}  // namespace
}  // namespace jaxops::cpu
