// Ranks and keys: unsigned integers that compare as the values they stand for.
#pragma once

#include <cfloat>

#include "core/element.h"

namespace jaxops {

template <class T>
using RankOf = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

// All ones if the top bit is set.
template <class Unsigned>
JAXOPS_INLINE Unsigned spread_sign(Unsigned bits) {
  return static_cast<std::make_signed_t<Unsigned>>(bits) >> (8 * sizeof(Unsigned) - 1);
}

enum class NumberKind { kFloat, kSigned, kUnsigned };

// Maps the bits of any number one-to-one to a rank, best highest. Floats are in IEEE total order.
// The kind and the direction are masks, so one kernel serves every type of a width.
template <class Bits>
struct TotalOrder {
  using Rank = RankOf<Bits>;
  // Narrow types sit in the top bits of their rank.
  static constexpr int kPadding = 8 * (sizeof(Rank) - sizeof(Bits));

  Rank flip_if_negative;
  Rank flip;

  static TotalOrder of(NumberKind kind, bool largest) {
    const Rank all = ~Rank{0} << kPadding;
    const Rank sign = ~(~Rank{0} >> 1);
    return {kind == NumberKind::kFloat ? all ^ sign : 0,
            (kind == NumberKind::kUnsigned ? 0 : sign) ^ (largest ? 0 : all)};
  }

  JAXOPS_INLINE Rank rank(Bits bits) const {
    const Rank top = Rank{bits} << kPadding;
    return top ^ (spread_sign(top) & flip_if_negative) ^ flip;
  }

  JAXOPS_INLINE Bits value(Rank rank) const {
    const Rank top = rank ^ flip;
    return (top ^ (spread_sign(top) & flip_if_negative)) >> kPadding;
  }
};

// The rank of a score that is neither -0 nor a NaN with its sign set.
template <class Float>
JAXOPS_INLINE RankOf<Float> canonical_score_rank(Float x) {
  using Rank = RankOf<Float>;
  const Rank bits = bit_cast<Rank>(x);
  return bits ^ (spread_sign(bits) | ~(~Rank{0} >> 1));
}

// The rank of a score or logit. Every NaN is highest, and zeros are equal.
template <class Float>
JAXOPS_INLINE RankOf<Float> score_rank(Float x) {
#ifdef __CUDA_ARCH__
  // A GPU's float addition gives one NaN only, the highest.
  if constexpr (sizeof(Float) == 4) return canonical_score_rank(__fadd_rn(x, 0.f));
#endif
  // Subnormals count as zero, so that threads which flush them agree with those that do not. The
  // tests are on the bits, so that loops over them vectorise.
  using Rank = RankOf<Float>;
  const Rank smallest = bit_cast<Rank>(static_cast<Float>(sizeof(Float) == 4 ? FLT_MIN : DBL_MIN)),
             infinity = bit_cast<Rank>(Float{kInfinity<Float>});
  const Rank bits = bit_cast<Rank>(x), magnitude = bits & (~Rank{0} >> 1);
  const Float kept = bit_cast<Float>(bits & -Rank{magnitude >= smallest});
  return canonical_score_rank(kept) | -Rank{magnitude > infinity};
}

template <class Float>
JAXOPS_INLINE Float score_of_rank(RankOf<Float> rank) {
  using Rank = RankOf<Float>;
  return bit_cast<Float>(static_cast<Rank>(rank ^ (~spread_sign(rank) | ~(~Rank{0} >> 1))));
}

// A rank and where it was found, as one integer: the higher rank wins, then the lower position.
// Positions stay below 2^31, so a zero is under every real key.
template <class Rank>
struct RankedPosition {
  std::conditional_t<sizeof(Rank) == 4, uint64_t, unsigned __int128> bits;

  JAXOPS_INLINE static RankedPosition of(Rank rank, uint32_t position) {
    return {static_cast<decltype(bits)>(rank) << 8 * sizeof(Rank) | ~position};
  }

  JAXOPS_INLINE static RankedPosition lowest_with(Rank rank) { return of(rank, ~0u); }

  JAXOPS_INLINE Rank rank() const { return bits >> 8 * sizeof(Rank); }
  JAXOPS_INLINE uint32_t position() const { return ~static_cast<uint32_t>(bits); }
  JAXOPS_INLINE RankedPosition moved_to(uint32_t position) const { return of(rank(), position); }

  // Turns a cut-off among groups into one among their members.
  JAXOPS_INLINE RankedPosition at_end_of_group(int group_log2) const {
    return moved_to(((position() + 1) << group_log2) - 1);
  }

  JAXOPS_INLINE bool operator>(const RankedPosition& other) const { return bits > other.bits; }
};

}  // namespace jaxops
