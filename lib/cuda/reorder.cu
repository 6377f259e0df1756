#include "cuda/device.cuh"
#include "cuda/launch.h"

namespace jaxops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kUnitsPerThread = kMaxReorderedBeams / kThreads;

__device__ __forceinline__ bool differ(uint4 a, uint4 b) {
  return (a.x ^ b.x) | (a.y ^ b.y) | (a.z ^ b.z) | (a.w ^ b.w);
}

template <class Unit>
__device__ __forceinline__ bool differ(Unit a, Unit b) {
  return a != b;
}

// A block holds the same columns of all of an item's beams, so it can read before it writes.
template <class Unit>
__global__ void __launch_bounds__(kThreads)
    reorder_rows(const __grid_constant__ Reorder p, Divisor<uint32_t> tiles, int columns_log2) {
  __shared__ Unit staged[kMaxReorderedBeams];
  __shared__ uint16_t parents[kMaxReorderedBeams];
  __shared__ uint32_t involved[kMaxReorderedBeams / 32];
  const auto [family, tile] = tiles.divide(blockIdx.x);
  if (threadIdx.x < kMaxReorderedBeams / 32) involved[threadIdx.x] = 0;
  __syncthreads();
  const int32_t* given = p.parents_of(family);
  for (uint32_t beam = threadIdx.x; beam < p.beams; beam += kThreads) {
    const uint32_t parent = parents[beam] = p.in_range(given[beam]);
    if (parent == beam) continue;
    atomicOr(&involved[beam / 32], 1u << beam % 32);
    atomicOr(&involved[parent / 32], 1u << parent % 32);
  }
  __syncthreads();

  const int64_t row_units = p.row_bytes / sizeof(Unit), first = int64_t{tile} << columns_log2;
  Unit* rows = reinterpret_cast<Unit*>(p.rows) + int64_t{family} * p.beams * row_units + first;
  const auto for_each_unit = [&](auto visit) {
#pragma unroll
    for (int u = 0; u < kUnitsPerThread; ++u) {
      const uint32_t i = u * kThreads + threadIdx.x;
      const uint32_t beam = i >> columns_log2, column = i & ((1u << columns_log2) - 1);
      if (first + column < row_units && (involved[beam / 32] >> beam % 32 & 1))
        visit(u, beam, column);
    }
  };
  Unit own[kUnitsPerThread] = {};
  for_each_unit(
      [&](int u, uint32_t beam, uint32_t column) { own[u] = rows[beam * row_units + column]; });
#pragma unroll
  for (int u = 0; u < kUnitsPerThread; ++u) staged[u * kThreads + threadIdx.x] = own[u];
  __syncthreads();
  for_each_unit([&](int u, uint32_t beam, uint32_t column) {
    const Unit inherited = staged[(uint32_t{parents[beam]} << columns_log2) + column];
    if (differ(inherited, own[u])) rows[beam * row_units + column] = inherited;
  });
}

// A small state is done soonest with a thread for each unit, and no thought for what stays.
template <class Unit>
__global__ void __launch_bounds__(kMaxThreads)
    reorder_units(const __grid_constant__ Reorder p, Divisor<uint32_t> tiles, int columns_log2) {
  const auto [family, tile] = tiles.divide(blockIdx.x);
  const uint32_t row_units = p.row_bytes / sizeof(Unit), beam = threadIdx.x >> columns_log2;
  const uint32_t column = tile << columns_log2 | threadIdx.x & ((1u << columns_log2) - 1);
  Unit* rows = reinterpret_cast<Unit*>(p.rows) + family * p.beams * row_units;
  const Unit inherited =
      rows[p.in_range(p.parents_of(family)[beam]) * row_units + smaller(column, row_units - 1)];
  __syncthreads();
  if (column < row_units) rows[beam * row_units + column] = inherited;
}

template <class Unit>
cudaError_t launch_units(const Reorder& p, cudaStream_t stream) {
  const int64_t row_units = p.row_bytes / sizeof(Unit);
  if (p.beams <= kMaxThreads && p.bytes() / sizeof(Unit) <= few_elements()) {
    const int columns_log2 =
        std::clamp(ceil_log2(kThreads) - ceil_log2(p.beams), 0, ceil_log2(row_units));
    const int64_t tiles = ceil_div(row_units, 1 << columns_log2);
    return run(reorder_units<Unit>, {p.families() * tiles, p.beams << columns_log2}, stream, p,
               Divisor<uint32_t>(tiles), columns_log2);
  }
  const int columns_log2 = ceil_log2(kMaxReorderedBeams) - ceil_log2(p.beams);
  const int64_t tiles = ceil_div(row_units, int64_t{1} << columns_log2);
  return run(reorder_rows<Unit>, {p.families() * tiles, kThreads}, stream, p,
             Divisor<uint32_t>(tiles), columns_log2);
}

}  // namespace

cudaError_t launch(const Reorder& p, Workspace, cudaStream_t stream) {
  if (p.bytes() == 0) return cudaSuccess;
  if (p.beams > kMaxReorderedBeams) return cudaErrorInvalidValue;
  JAXOPS_TRY(copy_unless_aliased(p.rows, p.old_rows, p.bytes(), stream));
  if (p.row_bytes % 16 == 0) return launch_units<uint4>(p, stream);
  if (p.row_bytes % 4 == 0) return launch_units<uint32_t>(p, stream);
  if (p.row_bytes % 2 == 0) return launch_units<uint16_t>(p, stream);
  return launch_units<uint8_t>(p, stream);
}

}  // namespace jaxops::cuda
