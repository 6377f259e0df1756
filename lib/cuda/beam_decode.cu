// Following parents is a chain of dependent loads, so time is cut into chunks. Each chunk maps the
// beam at its end to the beam before its start, a scan composes those maps, and then every chunk
// writes its part of every path at once.
#include "cuda/device.cuh"
#include "cuda/launch.h"

namespace jaxops::cuda {
namespace {

// A block takes `paths` of an item's paths: all of them whenever there are several chunks.
__global__ void __launch_bounds__(kMaxThreads)
    decode_paths(const __grid_constant__ BeamDecode p, int paths, int chunks, int item_blocks) {
  __shared__ int32_t beam_before[2][kMaxThreads];
  __shared__ uint32_t first_end[kMaxThreads];
  const BeamTree tree(p, blockIdx.x / item_blocks);
  const int chunk = threadIdx.x / paths, column = threadIdx.x % paths;
  const int64_t path = int64_t{blockIdx.x % item_blocks} * paths + column;
  const bool active = path < p.beams;
  const int64_t steps = (static_cast<uint32_t>(tree.length) + chunks - 1) / chunks;
  const int64_t begin = smaller(chunk * steps, tree.length);
  const int64_t end = smaller(begin + steps, tree.length);
  if (chunk == 0) first_end[column] = tree.length;

  int32_t beam = path;
  if (chunks > 1) {
    for (int64_t step = end - 1; step >= begin; --step) beam = tree.parent(step, beam);
    int turn = 0;
    beam_before[turn][threadIdx.x] = beam;
    __syncthreads();
    for (int distance = 1; distance < chunks; distance *= 2, turn ^= 1) {
      const int32_t* maps = beam_before[turn];
      const int32_t entering =
          chunk + distance < chunks ? maps[threadIdx.x + distance * paths] : column;
      beam_before[turn ^ 1][threadIdx.x] = entering < 0 ? -1 : maps[chunk * paths + entering];
      __syncthreads();
    }
    beam = chunk + 1 < chunks ? beam_before[turn][threadIdx.x + paths] : column;
  }

  int64_t found = tree.length;
  for (int64_t step = end - 1; active && step >= begin; --step) {
    if (tree.write_step(step, path, beam)) found = step;
  }
  if (!p.has_end) return;
  if (found < tree.length) atomicMin(&first_end[column], static_cast<uint32_t>(found));
  __syncthreads();
  if (!active) return;
  for (int64_t step = int64_t{first_end[column]} + chunk; step < p.time; step += chunks) {
    p.out.set(tree.at(step, path), p.end_id);
  }
}

}  // namespace

cudaError_t launch(const BeamDecode& p, Workspace, cudaStream_t stream) {
  const int64_t items = p.outer * p.batch;
  if (items == 0 || p.time == 0 || p.beams == 0) return cudaSuccess;
  const int paths = std::min<int64_t>(p.beams, kMaxThreads);
  const int item_blocks = ceil_div(p.beams, paths);
  // Chunks read the parents twice, so there are no more of them than it takes to fill the GPU.
  const int64_t filling = ceil_div(int64_t{multiprocessors()} * 2 * kMaxThreads, items * paths);
  const int chunks = std::min({int64_t{kMaxThreads / paths}, ceil_div(p.time, 2),
                               std::max(filling, ceil_div(kWarpSize, paths))});
  return run(decode_paths, {items * item_blocks, paths * chunks}, stream, p, paths, chunks,
             item_blocks);
}

}  // namespace jaxops::cuda
