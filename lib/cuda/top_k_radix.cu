// A block takes one tile of one row. Blocks exchange only digit counts, from one launch to the
// next, so nothing needs zeroing and any number of rows of any length fills the GPU.
// (CUB's segmented sort gives a row one block, and its plain sort would need the row in the key.)
#include "cuda/radix_select.cuh"
#include "cuda/radix_sort.cuh"
#include "cuda/top_k_radix.h"

namespace jaxops::cuda {
namespace {

template <class Bits, int kPerThread>
cudaError_t select_and_sort(const TopK& p, const RadixPlan& plan, Carver carver,
                            cudaStream_t stream) {
  using Tiles = RadixTiles<Bits, kPerThread>;
  const bool selects = plan.selects(p.rows);
  Pairs<Bits> buffers[2];
  Tally tallies[2];
  for (int i = 0; i < 2; ++i) {
    buffers[i] = {carver.take<Bits>(p.rows * plan.value_bytes()),
                  carver.take<int32_t>(p.rows * plan.index_bytes()),
                  static_cast<uint32_t>(selects ? p.k : p.n)};
    tallies[i] = {carver.take<uint32_t>(p.rows * plan.count_bytes()),
                  carver.take<RadixPlan::Progress>(p.rows * plan.progress_bytes())};
  }
  const TotalOrder<Bits> order = ValueRanking<Bits>(p).order;
  Tiles tiles({static_cast<Bits*>(const_cast<void*>(p.x)), nullptr, static_cast<uint32_t>(p.n)},
              order, p.rows);
  if (selects) {
    JAXOPS_TRY(radix_select(tiles, tallies, buffers[1], stream));
    tiles = Tiles(buffers[1], order, p.rows);
  }
  const Pairs<Bits> result{static_cast<Bits*>(p.values), p.indices, static_cast<uint32_t>(p.k)};
  return radix_sort(tiles, tallies[0], buffers, result, p.varying_bytes, stream);
}

}  // namespace

cudaError_t launch_radix_top_k(const TopK& p, Workspace workspace, cudaStream_t stream) {
  const RadixPlan plan{p.n, p.k, p.element_bytes};
  if (workspace.bytes < p.rows * plan.row_bytes()) return cudaErrorInvalidValue;
  return visit_width(p.element_bytes, [&]<class Bits>(Bits) {
    // Large tiles write longer runs of each digit. Small ones finish sooner and pad less.
    if constexpr (sizeof(Bits) == 4) {
      if (p.n >= 1 << 16 && p.rows * p.n >= 3 << 20)
        return select_and_sort<Bits, 16>(p, plan, {workspace.data}, stream);
    }
    return select_and_sort<Bits, 8>(p, plan, {workspace.data}, stream);
  });
}

}  // namespace jaxops::cuda
