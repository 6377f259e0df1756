#include "cuda/copy_rows.cuh"
#include "cuda/launch.h"

namespace jaxops::cuda {
namespace {

template <class Index>
struct PickedRows {
  RowPicks picks;
  Divisor<Index> m, outer;

  struct Cursor {
    Index source, row;
  };

  __device__ Cursor find(Index row) const {
    const auto [table, pick] = m.divide(row);
    const int64_t picked = picks.row(outer.divide(table).quotient * m.value + pick);
    const Index source = table * static_cast<Index>(picks.n) + static_cast<Index>(picked);
    return {picked < 0 ? kNoRow<Index> : source, row};
  }

  __device__ void advance(Cursor& cursor) const { cursor = find(cursor.row + 1); }
};

}  // namespace

cudaError_t launch(const Gather& p, Workspace, cudaStream_t stream) {
  const RowPicks& picks = p.picks;
  const int64_t tables = picks.items * picks.outer;
  const RowCopyShape shape{.source = p.table,
                           .out = p.out,
                           .rows = tables * picks.m,
                           .row_bytes = p.row_bytes,
                           .most_rows = tables * picks.n,
                           .rereads = picks.m >= 2 * picks.n,
                           .fill = p.fill};
  return with_row_copy(shape, [&]<class Unit, class Index>(const RowCopy<Unit, Index>& copy) {
    const PickedRows<Index> map{picks, Divisor<Index>(picks.m), Divisor<Index>(picks.outer)};
    return launch_copy(copy, map, stream);
  });
}

}  // namespace jaxops::cuda
