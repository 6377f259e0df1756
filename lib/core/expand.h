// The expand problem and its transpose.
#pragma once

#include <vector>

#include "core/element.h"

namespace jaxops {

// The tiled array's shape as factors, outermost first. Each either repeats what lies inside it or
// is an axis of the small array. Ones are dropped and neighbours of a kind merged, so they
// alternate.
struct Tiling {
  struct Factor {
    int64_t size;
    bool repeats;
  };

  std::vector<Factor> factors;

  void add_inner_factor(int64_t size, bool repeats) {
    if (size == 1) return;
    if (factors.empty() || factors.back().repeats != repeats) factors.push_back({1, repeats});
    factors.back().size *= size;
  }

  // Removes the innermost factor and returns its size if it is of this kind, and else returns 1.
  int64_t take_inner(bool repeats) {
    if (factors.empty() || factors.back().repeats != repeats) return 1;
    const int64_t size = factors.back().size;
    factors.pop_back();
    return size;
  }

  int64_t size(bool repeats) const {
    int64_t product = 1;
    for (const Factor& factor : factors) product *= factor.repeats == repeats ? factor.size : 1;
    return product;
  }

  int64_t size() const { return size(false) * size(true); }
};

// Maps a number that counts through some axes to an offset.
template <class Divide, class Index>
struct AxisWalk {
  // Factors are at least 2, so no array that fits in memory has more.
  static constexpr int kMaxAxes = 44;

  int axes = 0;  // innermost first
  Divide sizes[kMaxAxes];
  Index strides[kMaxAxes] = {};

  void add_outer_axis(int64_t size, int64_t stride) {
    sizes[axes] = Divide(size);
    strides[axes++] = stride;
  }

  // From the tiled array's elements to the small one's.
  static AxisWalk to_small(const Tiling& tiling) {
    AxisWalk walk;
    int64_t stride = 1;
    for (auto factor = tiling.factors.rbegin(); factor != tiling.factors.rend(); ++factor) {
      walk.add_outer_axis(factor->size, factor->repeats ? 0 : stride);
      if (!factor->repeats) stride *= factor->size;
    }
    return walk;
  }

  // From the factors of one kind to the tiled array, in which the innermost has `stride`.
  static AxisWalk to_tiled(const Tiling& tiling, bool repeats, int64_t stride) {
    AxisWalk walk;
    for (auto factor = tiling.factors.rbegin(); factor != tiling.factors.rend(); ++factor) {
      if (factor->repeats == repeats) walk.add_outer_axis(factor->size, stride);
      stride *= factor->size;
    }
    return walk;
  }

  JAXOPS_INLINE Index offset(Index index) const {
    Index offset = 0;
    int axis = 0;
    JAXOPS_NO_UNROLL
    for (; axis < axes - 1; ++axis) {
      const auto split = sizes[axis].divide(index);
      offset += split.remainder * strides[axis];
      index = split.quotient;
    }
    return offset + index * strides[axis];
  }
};

struct Expand {
  Tiling tiling;
  const void* x;
  void* out;
  int element_bytes;
};

struct SumTiles {
  Tiling tiling;
  const void* tiled;
  void* out;
  int64_t items;
  FloatType type;
};

}  // namespace jaxops
