#include "cuda/copy_rows.cuh"
#include "cuda/launch.h"

namespace jaxops::cuda {
namespace {

template <class Index>
struct TiledRows {
  AxisWalk<Divisor<Index>, Index> walk;

  struct Cursor {
    Index source, next_tile, left;  // `left` counts the rows before `next_tile`
  };

  __device__ Cursor find(Index row) const {
    const Index left = walk.axes ? walk.sizes[0].value - walk.sizes[0].divide(row).remainder : 1;
    return {walk.offset(row), row + left, left};
  }

  __device__ void advance(Cursor& cursor) const {
    ++cursor.source;
    if (--cursor.left == 0) cursor = find(cursor.next_tile);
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
  return with_row_copy(shape, [&]<class Unit, class Index>(const RowCopy<Unit, Index>& copy) {
    const TiledRows<Index> map{AxisWalk<Divisor<Index>, Index>::to_small(rows)};
    return launch_copy(copy, map, stream);
  });
}

}  // namespace jaxops::cuda
