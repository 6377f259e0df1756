#include "cuda/copy_rows.cuh"
#include "cuda/launch.h"

namespace jaxops::cuda {
namespace {

template <class Index>
struct PickedRow {
  RowPicks picks;
  Divisor<Index> m, outer;

  __device__ Index operator()(Index row) const {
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
  const auto make_source_row = [&]<class Index>(Index) {
    return PickedRow<Index>{picks, Divisor<Index>(picks.m), Divisor<Index>(picks.outer)};
  };
  return launch_copy_rows(p.table, tables * picks.n, p.out, tables * picks.m, p.row_bytes, p.fill,
                          make_source_row, stream);
}

}  // namespace jaxops::cuda
