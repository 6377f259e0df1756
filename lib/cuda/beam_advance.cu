#include "cuda/launch.h"
#include "cuda/team.cuh"

namespace jaxops::cuda {
namespace {

__global__ void __launch_bounds__(kMaxThreads)
    advance_beams(const __grid_constant__ BeamAdvance problem, char* workspace,
                  int64_t item_bytes) {
  char* scratch = item_bytes ? workspace + blockIdx.x * item_bytes : dynamic_shared_memory();
  advance_item(problem, blockIdx.x, reinterpret_cast<PoolEntry*>(scratch), BlockTeam{});
}

}  // namespace

cudaError_t launch(const BeamAdvance& p, Workspace workspace, cudaStream_t stream) {
  const int64_t item_bytes = beam_advance_workspace(p.beams);
  if (workspace.bytes < p.items * item_bytes) return cudaErrorInvalidValue;
  const int64_t entries = advance_scratch_entries(p.beams);
  const int threads = std::min<int64_t>(round_up(entries, kWarpSize), kMaxThreads);
  const int64_t shared_bytes = item_bytes ? 0 : entries * sizeof(PoolEntry);
  return run(advance_beams, {p.items, threads, shared_bytes}, stream, p, workspace.data,
             item_bytes);
}

}  // namespace jaxops::cuda
