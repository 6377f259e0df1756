// expand and its transpose see the tiled array as blocks: a row of the small array, several times
// over.
#pragma once

#include "core/divisor.h"
#include "core/expand.h"

namespace jaxops::cpu {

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

}  // namespace jaxops::cpu
