#include "cuda/copy_rows.cuh"
#include "cuda/launch.h"

namespace jaxops::cuda {
namespace {

template <class Index>
struct PickedRow {
  RowPicks picks;
  Divisor<Index> m, outer;

  __device__ const PickedRow& for_rows(Index, Index) const { return *this; }

  __device__ Index source_row(Index row) const {
    const auto [table, pick] = m.divide(row);
    const int64_t picked = picks.row(outer.divide(table).quotient * m.value + pick);
    return picked < 0 ? kNoRow<Index>
                      : table * static_cast<Index>(picks.n) + static_cast<Index>(picked);
  }
};

}  // namespace

cudaError_t launch(const Gather& p, Workspace, cudaStream_t stream) {
  const RowPicks& picks = p.picks;
  const int64_t tables = picks.items * picks.outer;
  const auto with_map = [&]<class Index>(Index, auto launch) {
    return launch(PickedRow<Index>{picks, Divisor<Index>(picks.m), Divisor<Index>(picks.outer)});
  };
  return launch_copy_rows({.source = p.table,
                           .out = p.out,
                           .rows = tables * picks.m,
                           .row_bytes = p.row_bytes,
                           .most_rows = tables * picks.n,
                           .fill = p.fill},
                          with_map, stream);
}

}  // namespace jaxops::cuda
