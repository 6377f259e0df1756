#include "cuda/launch.h"
#include "cuda/sequence_bounds.cuh"

namespace jaxops::cuda {

cudaError_t launch(const RunningTotal& p, Workspace workspace, cudaStream_t stream) {
  const Sequences& s = p.sequences;
  if (s.items == 0) return cudaSuccess;
  if (workspace.bytes < s.items * SequencePlan{s.count}.item_bytes()) return cudaErrorInvalidValue;
  TileTable<uint32_t> table(s);
  JAXOPS_TRY(measure_tiles(table, table.item_blocks(), {workspace.data}, stream));
  return find_bounds<uint32_t>(table, {reinterpret_cast<uint32_t*>(p.out)}, 0, stream);
}

}  // namespace jaxops::cuda
