// A block lists the distinct keys that its beams can see, and its warps share out that list. So an
// ancestor is read once however many beams descend from it, and a dead branch is never read.
#include "cuda/attention_direct.cuh"
#include "cuda/attention_list.cuh"
#include "cuda/cluster.cuh"
#include "cuda/launch.h"

namespace jaxops::cuda {
namespace {

// As many as one multiprocessor has registers for.
template <int kSize>
constexpr int kMaxWarps = kSize <= 64    ? 16
                          : kSize <= 128 ? 12
                                         : 8;

// Where four columns of one of the tile's rows go, or null if it has no such row or columns.
template <class T>
__device__ __forceinline__ T* place_in_result(const Attention& p, const AttentionShape& shape,
                                              const QueryTile& tile, int index, int column) {
  const QueryTile::Row row = tile.row(p, shape, index);
  if (!row.exists || column >= p.size) return nullptr;
  return static_cast<T*>(p.out) + p.out_row(tile.item, row.beam, tile.head, row.member) + column;
}

// Memory would otherwise be idle until the block has its first list.
template <class T>
__device__ __forceinline__ void prefetch_prompt(const Attention& p, const AttentionHead& at,
                                                uint32_t split) {
  constexpr int kLines = 128, kLine = kLineBytes / sizeof(T);
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < 2 * kLines; i += blockDim.x) {
    const uint32_t first = (split * kLines + i / 2) * kLine;
    if (first >= int64_t{p.prompt} * p.size) break;
    prefetch(static_cast<const T*>(i % 2 ? p.prompt_values : p.prompt_keys) + at.prompt + first);
  }
}

// No block reads the fresh position from the cache, so this needs no barrier.
template <class T, int kVectors>
__device__ __forceinline__ void append(const Attention& p, const AttentionShape& shape,
                                       const QueryTile& tile, const AttentionHead& at) {
#pragma unroll 1
  for (int i = blockDim.x - 1 - threadIdx.x; i < 2 * kVectors * shape.tile_beams; i += blockDim.x) {
    const int beam = tile.first_beam + i / (2 * kVectors), column = i % kVectors * Vector<T>::kSize;
    if (beam >= p.beams || column >= p.size) continue;
    const bool is_value = i / kVectors % 2;
    const int64_t fresh = p.given_row(tile.item, beam, tile.head, p.group + is_value);
    T* cache = static_cast<T*>(is_value ? p.values : p.keys);
    store_aligned(cache + p.cache_row(at, at.length - 1, beam) + column,
                  load_aligned(static_cast<const T*>(p.given) + fresh + column));
  }
}

template <class T, int kSize>
__global__ void __launch_bounds__(kMaxWarps<kSize>* kWarpSize, 1)
    attend(const __grid_constant__ Attention p, const __grid_constant__ AttentionShape shape) {
  using Warp = WarpAttention<T, kSize>;
  constexpr int kVectors = kSize / Vector<T>::kSize, kStride = kSize + kPartialExtra;
  __shared__ uint32_t counts[kCandidates * kMaxWarps<kSize>];
  __shared__ const uint4* sources[6];
  // The queries, each warp's keys and values, and the list. Afterwards, the warps' partial results.
  const int warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize;
  uint4* queries = reinterpret_cast<uint4*>(dynamic_shared_memory());
  uint4* staged = queries + kQueryRows * Warp::kQueryStride;
  Entry* entries = reinterpret_cast<Entry*>(staged + warps * Warp::kStagedVectors);
  float* partials = reinterpret_cast<float*>(queries);

  if (shape.splits.is_cluster()) cluster_arrive();
  const auto [tile_index, split] = shape.splits.count.divide(blockIdx.x);
  const QueryTile tile(shape, tile_index);
  const int head_vectors = p.size / Vector<T>::kSize;
#pragma unroll 1
  for (int i = threadIdx.x; i < kQueryRows * kVectors; i += blockDim.x) {
    const QueryTile::Row row = tile.row(p, shape, i / kVectors);
    const bool exists = row.exists && i % kVectors < head_vectors;
    const int64_t first = p.given_row(tile.item, row.beam, tile.head, row.member);
    const T* from = static_cast<const T*>(p.given);
    start_copy(queries + i / kVectors * Warp::kQueryStride + i % kVectors,
               exists ? from + first + i % kVectors * Vector<T>::kSize : from, exists);
  }
  EntryLister<T> lister(p, shape, tile, split);
  lister.fetch(0);
  const AttentionHead at = p.locate(tile.call, tile.item, tile.head);
  LaneRows rows;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const QueryTile::Row row = tile.row(p, shape, lane_id() / 4 + 8 * r);
    rows.beam_bit[r] = row.exists ? 1u << (row.beam - tile.first_beam) : 0;
    rows.bias[r] = row.exists && p.bias ? static_cast<const float*>(p.bias) +
                                              p.bias_row(tile.item, tile.head, row.member)
                                        : nullptr;
  }
  if (threadIdx.x < 2) {
    const int is_value = threadIdx.x;
    const auto set = [&](Source source, const void* rows, int64_t first) {
      sources[3 * is_value + source] =
          reinterpret_cast<const uint4*>(static_cast<const T*>(rows) + first);
    };
    set(kPrompt, is_value ? p.prompt_values : p.prompt_keys, at.prompt);
    set(kCache, is_value ? p.values : p.keys, at.cache);
    set(kFresh, p.given, p.given_row(tile.item, 0, tile.head, p.group + is_value));
  }
  prefetch_prompt<T>(p, at, split);
  finish_copies();

  Warp attention(queries, staged + warp * Warp::kStagedVectors, rows, shape.scale);
  int busy_warps = 0;
#pragma unroll 1
  for (int round = 0; lister.has_round(round, at); ++round) {
    const int count = lister.list(round, at, entries, counts);
    if (lister.has_round(round + 1, at)) lister.fetch(round + 1);
    busy_warps = larger<int>(busy_warps, smaller<int>(warps, ceil_div(count, Warp::kEntries)));
    attention.attend({entries, count, sources, head_vectors}, warp * Warp::kEntries,
                     warps * Warp::kEntries);
  }
  if (p.appends && at.valid && split == 0 && tile.first_member == 0)
    append<T, kVectors>(p, shape, tile, at);
  __syncthreads();
  if (warp < busy_warps) attention.store(partials + warp * shape.rows * kStride, shape.rows);
  __syncthreads();
  WarpPartials{partials, busy_warps, shape.rows, floor_log2(kSize), at.valid}.merge(
      shape.splits, split, p.size,
      reinterpret_cast<float*>(dynamic_shared_memory() + shape.inbox_offset),
      [&](int row, int column) { return place_in_result<T>(p, shape, tile, row, column); });
}

// A block for each row of each tile. Neighbouring lanes share out the splits of four columns.
template <class T>
__global__ void __launch_bounds__(kMaxThreads, 1)
    merge_splits(const __grid_constant__ Attention p, const __grid_constant__ AttentionShape shape,
                 Divisor<uint32_t> rows, int lanes_log2) {
  const auto [tile, row] = rows.divide(blockIdx.x);
  const int lanes = 1 << lanes_log2, lane = threadIdx.x & (lanes - 1);
  const int column = 4 * (threadIdx.x >> lanes_log2),
            stride = shape.rows * (p.size + kPartialExtra);
  T* out = place_in_result<T>(p, shape, QueryTile(shape, tile), row, column);
  const float* partials = shape.splits.workspace +
                          (int64_t{tile} * shape.splits.count.value + lane) * stride +
                          row * (p.size + kPartialExtra);
  const int count = out ? (shape.splits.count.value - lane + lanes - 1) >> lanes_log2 : 0;
  Partial all = Partial::merged(partials, p.size, column, count, lanes * stride);
  all.merge_lanes(lanes);
  if (out && lane == 0) all.finish(out);
}

// Also places the inbox.
template <class T, int kSize>
Grid plan_grid(const Attention& p, AttentionShape& shape, int64_t tiles) {
  using Warp = WarpAttention<T, kSize>;
  const int64_t splits = shape.splits.count.value, blocks = tiles * splits;
  const int64_t query_bytes = kQueryRows * Warp::kQueryStride * kVectorBytes,
                inbox_bytes = shape.splits.inbox_bytes(shape.rows, p.size);
  const int64_t warp_bytes =
      std::max(Warp::kStagedVectors * kVectorBytes + kCandidates * kWarpSize * sizeof(Entry),
               shape.rows * (kSize + kPartialExtra) * sizeof(float));
  // As many warps as have work, and let all blocks run at once.
  const int64_t fitting = kMaxWarps<kSize> / ceil_div(blocks, multiprocessors());
  const int64_t steps = ceil_div(p.prompt + p.capacity, Warp::kEntries * splits);
  const int warps = std::min(std::max<int64_t>(std::min(fitting, round_up(steps, 4)), 2),
                             (max_dynamic_shared_bytes() - query_bytes - inbox_bytes) / warp_bytes);
  shape.inbox_offset = query_bytes + warps * warp_bytes;
  return {blocks, warps * kWarpSize, shape.inbox_offset + inbox_bytes,
          shape.splits.is_cluster() ? static_cast<int>(splits) : 1};
}

template <class T, int kSize>
cudaError_t launch_sized(const Attention& p, const AttentionPlan& plan, AttentionShape shape,
                         cudaStream_t stream) {
  // A cluster merges its splits sooner than a second launch does, but has fewer of them.
  const int64_t tiles = plan.blocks, positions = int64_t{p.prompt} + p.capacity;
  const bool fits_one_step = positions <= kMaxWarps<kSize> * WarpAttention<T, kSize>::kEntries;
  const int64_t most =
      fits_one_step
          ? 1
          : std::min({int64_t{8}, multiprocessors() / tiles, ceil_div(positions, kWarpSize)});
  for (int64_t splits = most; splits > 1 && !plan.repays_merging(splits, shape.splits.count.value);
       --splits) {
    AttentionShape clustered = shape;
    clustered.splits = {Divisor<uint32_t>(splits)};
    const Grid grid = plan_grid<T, kSize>(p, clustered, tiles);
    if (clusters_at_once(attend<T, kSize>, splits, grid.threads, grid.shared_bytes) >= tiles)
      return run(attend<T, kSize>, grid, stream, p, clustered);
  }
  const Grid grid = plan_grid<T, kSize>(p, shape, tiles);
  JAXOPS_TRY(run(attend<T, kSize>, grid, stream, p, shape));
  if (shape.splits.count.value == 1) return cudaSuccess;
  const int lanes_log2 = std::min(ceil_log2(shape.splits.count.value), 4);
  const int threads = round_up(p.size / 4 << lanes_log2, kWarpSize);
  return run(merge_splits<T>, {tiles * shape.rows, threads}, stream, p, shape,
             Divisor<uint32_t>(shape.rows), lanes_log2);
}

}  // namespace

cudaError_t launch(const Attention& p, Workspace workspace, cudaStream_t stream) {
  JAXOPS_TRY(copy_unless_aliased(p.keys, p.old_keys, p.cache_bytes(), stream));
  JAXOPS_TRY(copy_unless_aliased(p.values, p.old_values, p.cache_bytes(), stream));
  const int64_t positions = int64_t{p.prompt} + p.capacity;
  const AttentionPlan plan(p.calls * p.items * p.heads, p.beams, p.group, p.size, positions,
                           byte_width(p.type));
  if (plan.blocks * p.size == 0) return cudaSuccess;
  const int available = std::min(multiprocessors(), kMaxFilledMultiprocessors);
  const int64_t most_rows = p.beams * std::max<int64_t>(p.capacity, p.heads * p.given_rows());
  if (!attention_has_kernel(p.size, positions, byte_width(p.type)) || most_rows >= UINT32_MAX ||
      workspace.bytes < plan.workspace_bytes(available)) {
    return cudaErrorInvalidValue;
  }
  const AttentionShape shape{.splits = {Divisor<uint32_t>(plan.splits(available)),
                                        reinterpret_cast<float*>(workspace.data)},
                             .tiles = Divisor<uint32_t>(plan.tiles),
                             .member_tiles = Divisor<uint32_t>(plan.member_tiles),
                             .heads = Divisor<uint32_t>(p.heads),
                             .items = Divisor<uint32_t>(p.items),
                             .tile_members = Divisor<uint32_t>(plan.tile_members),
                             .tile_beams = static_cast<int>(plan.tile_beams),
                             .beams_log2 = ceil_log2(plan.tile_beams),
                             .rows = static_cast<int>(plan.rows()),
                             .scale = static_cast<float>(p.scale)};
  return visit_narrow_float(p.type, [&]<class T>(T) {
    if (const auto launched = try_direct_attention<T>(p, plan, stream)) return *launched;
    constexpr int kLeast = 8 * Vector<T>::kSize;
    const auto sized = p.size <= kLeast ? launch_sized<T, kLeast>
                       : p.size <= 64   ? launch_sized<T, 64>
                       : p.size <= 128  ? launch_sized<T, 128>
                                        : launch_sized<T, 256>;
    return sized(p, plan, shape, stream);
  });
}

}  // namespace jaxops::cuda
