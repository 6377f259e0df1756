#include "cuda/copy_rows.cuh"
#include "cuda/launch.h"

namespace jaxops::cuda {
namespace {

template <class Index>
struct TiledRow {
  AxisWalk<Divisor<Index>, Index> walk;

  __device__ const TiledRow& for_rows(Index, Index) const { return *this; }
  __device__ Index source_row(Index row) const { return walk.offset(row); }

  __device__ Index rows_in_order(Index row) const {
    return walk.axes ? walk.sizes[0].value - walk.sizes[0].divide(row).remainder : 1;
  }
};

}  // namespace

cudaError_t launch(const Expand& p, Workspace, cudaStream_t stream) {
  if (p.tiling.size() == 0) return cudaSuccess;
  Tiling rows = p.tiling;
  RowCopyShape shape{
      .source = p.x, .out = p.out, .row_bytes = rows.take_inner(false) * p.element_bytes};
  shape.times = rows.take_inner(true);
  shape.rows = shape.most_rows = rows.size();
  shape.rounds = shape.row_bytes > kVectorBytes ? 4 : 1;
  const auto with_map = [&]<class Index>(Index, auto launch) {
    return launch(TiledRow<Index>{AxisWalk<Divisor<Index>, Index>::to_small(rows)});
  };
  return launch_copy_rows(shape, with_map, stream);
}

}  // namespace jaxops::cuda
