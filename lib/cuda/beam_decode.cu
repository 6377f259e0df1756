// Following parents is a chain of dependent loads, so time is cut into chunks. Each chunk maps the
// beam at its end to the beam before its start, a scan composes those maps, and then every chunk
// writes its part of every path at once.
#include "cuda/device.cuh"
#include "cuda/launch.h"

namespace jaxops::cuda {
namespace {

constexpr int kManyColumns = 256;

// A block's columns are `paths` of each of some items' paths: all of them whenever there are
// several chunks.
struct DecodeShape {
  Divisor<uint32_t> paths, columns, item_blocks;
  uint32_t block_items, chunks;
  AnyDivisor batch;
};

__global__ void __launch_bounds__(kMaxThreads)
    decode_paths(const __grid_constant__ BeamDecode p, const DecodeShape shape) {
  __shared__ int32_t beam_before[2][kMaxThreads];
  __shared__ uint32_t first_end[kMaxThreads];
  const uint32_t columns = shape.columns.value, chunks = shape.chunks;
  const auto [chunk, column] = shape.columns.divide(threadIdx.x);
  const auto [own_item, own_path] = shape.paths.divide(column);
  const auto [item_block, path_block] = shape.item_blocks.divide(blockIdx.x);
  const int64_t items = p.outer * p.batch,
                item = int64_t{item_block} * shape.block_items + own_item;
  const int64_t path = int64_t{path_block} * shape.paths.value + own_path;
  const bool active = item < items && path < p.beams;
  const auto [outer, in_batch] = shape.batch.divide(smaller(item, items - 1));
  const BeamTree tree(p, outer, in_batch);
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
    for (uint32_t distance = 1; distance < chunks; distance *= 2, turn ^= 1) {
      const int32_t* maps = beam_before[turn] + (threadIdx.x - own_path);
      const int32_t entering =
          chunk + distance < chunks ? maps[distance * columns + own_path] : own_path;
      beam_before[turn ^ 1][threadIdx.x] = entering < 0 ? -1 : maps[entering];
      __syncthreads();
    }
    beam = chunk + 1 < chunks ? beam_before[turn][threadIdx.x + columns] : own_path;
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
  if (p.is_copy()) return copy_unless_aliased(p.out.data, p.ids.data, p.bytes(), stream);
  const int64_t paths = std::min<int64_t>(p.beams, kMaxThreads);
  const int64_t item_blocks = ceil_div(p.beams, paths);
  // Neighbouring items are adjacent in memory, so a block takes several while the GPU stays full.
  const int64_t block_items =
      std::max<int64_t>(std::min(items / multiprocessors(), kManyColumns / paths), 1);
  const int64_t columns = block_items * paths;
  // Chunks read the parents twice, so there are no more of them than it takes to fill the GPU.
  const int64_t filling = ceil_div(few_elements(), items * paths);
  const int64_t chunks = std::min({kMaxThreads / columns, ceil_div(p.time, 2), filling});
  const DecodeShape shape{Divisor<uint32_t>(paths),       Divisor<uint32_t>(columns),
                          Divisor<uint32_t>(item_blocks), static_cast<uint32_t>(block_items),
                          static_cast<uint32_t>(chunks),  AnyDivisor(p.batch)};
  return run(decode_paths,
             {ceil_div(items, block_items) * item_blocks, static_cast<int>(columns * chunks)},
             stream, p, shape);
}

}  // namespace jaxops::cuda
