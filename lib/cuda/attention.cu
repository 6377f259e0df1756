// A block lists the distinct keys that its beams can see, and its warps share out that list. So an
// ancestor is read once however many beams descend from it, and a dead branch is never read.
#include "cuda/attention_tile.cuh"
#include "cuda/launch.h"

namespace jaxops::cuda {
namespace {

enum Source : uint16_t { kPrompt, kCache, kFresh };

// Candidates that a thread examines for each list.
constexpr int kCandidates = 4;

// As many as one multiprocessor has registers for.
template <int kSize>
constexpr int kMaxWarps = kSize <= 64    ? 16
                          : kSize <= 128 ? 12
                                         : 8;

struct AttentionShape {
  Divisor<uint32_t> splits, tiles, member_tiles, heads, items, tile_members;
  int tile_beams, beams_log2, rows;
  float scale;
  int64_t to_value[3];
  float* partials;  // of the splits
};

struct QueryTile {
  uint32_t call, item, head, first_beam, first_member;

  __device__ QueryTile(const AttentionShape& shape, uint32_t index) {
    const auto [of_head, tile] = shape.tiles.divide(index);
    const auto [beam_tile, member_tile] = shape.member_tiles.divide(tile);
    const auto [of_item, in_item] = shape.heads.divide(of_head);
    call = shape.items.divide(of_item).quotient, item = of_item, head = in_item;
    first_beam = beam_tile * shape.tile_beams;
    first_member = member_tile * shape.tile_members.value;
  }

  struct Row {
    uint32_t beam, member;
    bool exists;
  };

  __device__ Row row(const Attention& p, const AttentionShape& shape, uint32_t index) const {
    const auto [beam, member] = shape.tile_members.divide(index);
    return {first_beam + beam, first_member + member,
            index < shape.rows && first_beam + beam < p.beams && first_member + member < p.group};
  }
};

// Four columns of a row's partial result.
struct Partial {
  Vector<float> sums{};
  float max = -kInfinity<float>, total = 0;

  __device__ static Partial merged(const float* row, int size, int column, int count, int stride) {
    Partial all;
#pragma unroll 4
    for (int i = 0; i < count; ++i) all.max = fmaxf(all.max, row[i * stride + size]);
    const float base = all.max == -kInfinity<float> ? 0 : all.max;
#pragma unroll 4
    for (int i = 0; i < count; ++i, row += stride) {
      const float weight = fast_exp(row[size] - base);
      const auto sums = *reinterpret_cast<const Vector<float>*>(row + column);
      all.total += weight * row[size + 1];
#pragma unroll
      for (int e = 0; e < 4; ++e) all.sums.element[e] += weight * sums.element[e];
    }
    return all;
  }

  template <class T>
  __device__ void finish(T* out) {
    const float factor = total == 0 ? 0 : 1 / total;
#pragma unroll
    for (float& sum : sums.element) sum *= factor;
    store_aligned(out, narrow_all<T>(sums.element));
  }
};

// Gives `visit` each row of the tile that exists, four columns at a time, with their place in the
// result.
template <class T, class Visit>
__device__ __forceinline__ void for_each_result(const Attention& p, const AttentionShape& shape,
                                                const QueryTile& tile, int padded_size,
                                                Visit visit) {
#pragma unroll 1
  for (int i = 4 * threadIdx.x; i < shape.rows * padded_size; i += 4 * blockDim.x) {
    const int index = i / padded_size, column = i % padded_size;
    const QueryTile::Row row = tile.row(p, shape, index);
    if (!row.exists || column >= p.size) continue;
    visit(index, column,
          static_cast<T*>(p.out) + p.out_row(tile.item, row.beam, tile.head, row.member) + column);
  }
}

// Candidates are the prompt's positions, padded to whole warps, and then each generated position
// for each of the tile's beams. Splits take turns at them, a warp's worth at a time.
template <class T>
class EntryLister {
 public:
  __device__ EntryLister(const Attention& p, const AttentionShape& shape, const QueryTile& tile,
                         uint32_t split)
      : p_(p),
        shape_(shape),
        tile_(tile),
        split_(split),
        prompt_end_(round_up(p.prompt, kWarpSize)),
        beam_(lane_id() & ((1 << shape.beams_log2) - 1)),
        has_beam_(beam_ < shape.tile_beams && tile.first_beam + beam_ < p.beams) {}

  __device__ bool has_round(int round, const AttentionHead& at) const {
    const uint32_t first = round * kCandidates * blockDim.x * shape_.splits.value;
    return at.valid && first + split_ * kWarpSize < prompt_end_ + (at.length << shape_.beams_log2);
  }

  // Starts the loads that `list` needs. They do not wait for the cache's length.
  __device__ __forceinline__ void fetch(int round) {
#pragma unroll
    for (int c = 0; c < kCandidates; ++c) {
      const uint32_t index = candidate(round, c), t = (index - prompt_end_) >> shape_.beams_log2;
      fetched_[c] = 0;
      if (index < p_.prompt) {
        fetched_[c] = p_.prompt_mask[int64_t{tile_.item} * p_.prompt + index];
      } else if (index >= prompt_end_ && t < p_.capacity && has_beam_) {
        fetched_[c] = p_.slot(tile_.item, tile_.first_beam + beam_, t);
      }
    }
  }

  // Returns the number of entries. Its first barrier also ends the reading of the last list.
  __device__ __forceinline__ int list(int round, const AttentionHead& at, Entry* entries,
                                      uint32_t* counts) const {
    const int warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize;
    Entry mine[kCandidates];
    uint32_t listed[kCandidates];
#pragma unroll
    for (int c = 0; c < kCandidates; ++c) {
      mine[c] = entry(candidate(round, c), fetched_[c], at);
      listed[c] = __ballot_sync(kAllLanes, mine[c].beams != 0);
      if (lane_id() == 0) counts[c * warps + warp] = __popc(listed[c]);
    }
    __syncthreads();
    uint32_t total = 0;
#pragma unroll
    for (int c = 0; c < kCandidates; ++c) {
      const uint32_t count = lane_id() < warps ? counts[c * warps + lane_id()] : 0;
      const uint32_t before = total + sum_lanes(lane_id() < warp ? count : 0);
      if (mine[c].beams) entries[before + count_lower_lanes(listed[c])] = mine[c];
      total += sum_lanes(count);
    }
    __syncthreads();
    return total;
  }

 private:
  __device__ uint32_t candidate(int round, int c) const {
    const uint32_t first = (round * kCandidates + c) * blockDim.x + threadIdx.x - lane_id();
    return first * shape_.splits.value + split_ * kWarpSize + lane_id();
  }

  // It has no beams if it is masked, or if a lower beam lists it.
  __device__ __forceinline__ Entry entry(uint32_t index, uint32_t fetched,
                                         const AttentionHead& at) const {
    const auto address = [](const void* rows, int64_t offset) {
      return reinterpret_cast<const char*>(static_cast<const T*>(rows) + offset);
    };
    if (index < prompt_end_) {
      return {address(p_.prompt_keys, at.prompt + int64_t{index} * p_.size),
              static_cast<int32_t>(index), static_cast<uint16_t>(fetched ? ~0u : 0), kPrompt};
    }
    const int32_t t = (index - prompt_end_) >> shape_.beams_log2;
    if (__all_sync(kAllLanes, t >= at.length)) return {};
    const bool fresh = p_.appends && t == at.length - 1;
    const uint32_t slot = !has_beam_ ? ~0u : fresh ? tile_.first_beam + beam_ : fetched;
    uint32_t beams = 1u << beam_;
#pragma unroll 1
    for (int other = 1; other < 1 << shape_.beams_log2; ++other)
      beams |= uint32_t{__shfl_xor_sync(kAllLanes, slot, other) == slot} << (beam_ ^ other);
    const bool lists = has_beam_ && t < at.length && (beams & ((1u << beam_) - 1)) == 0;
    return {fresh ? address(p_.given, p_.given_row(tile_.item, slot, tile_.head, p_.group))
                  : address(p_.keys, p_.cache_row(at, t, slot)),
            p_.prompt + t, static_cast<uint16_t>(lists ? beams : 0), fresh ? kFresh : kCache};
  }

  const Attention& p_;
  const AttentionShape& shape_;
  const QueryTile& tile_;
  const uint32_t split_, prompt_end_;
  const int beam_;
  const bool has_beam_;
  uint32_t fetched_[kCandidates];
};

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
  __shared__ int64_t to_value[3];
  // The queries and the list, and afterwards the warps' partial results.
  uint4* queries = reinterpret_cast<uint4*>(dynamic_shared_memory());
  Entry* entries = reinterpret_cast<Entry*>(queries + kQueryRows * Warp::kQueryStride);
  float* partials = reinterpret_cast<float*>(queries);

  const auto [tile_index, split] = shape.splits.divide(blockIdx.x);
  const QueryTile tile(shape, tile_index);
  const int warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize;
  const int head_vectors = p.size / Vector<T>::kSize;
#pragma unroll 1
  for (int i = threadIdx.x; i < kQueryRows * kVectors; i += blockDim.x) {
    const QueryTile::Row row = tile.row(p, shape, i / kVectors);
    const bool exists = row.exists && i % kVectors < head_vectors;
    const int64_t first = p.given_row(tile.item, row.beam, tile.head, row.member);
    const T* from = static_cast<const T*>(p.given);
    start_copy(queries + i / kVectors * Warp::kQueryStride + i % kVectors,
               exists ? from + first + i % kVectors * Vector<T>::kSize : from,
               exists ? kVectorBytes : 0);
  }
  EntryLister<T> lister(p, shape, tile, split);
  lister.fetch(0);
  const AttentionHead at = p.locate(tile.call, tile.item, tile.head);
  if (threadIdx.x < 3) to_value[threadIdx.x] = shape.to_value[threadIdx.x];
  LaneRows rows;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const QueryTile::Row row = tile.row(p, shape, lane_id() / 4 + 8 * r);
    rows.beam_bit[r] = row.exists ? 1u << (row.beam - tile.first_beam) : 0;
    rows.bias[r] = row.exists && p.bias ? static_cast<const float*>(p.bias) +
                                              p.bias_row(tile.item, tile.head, row.member)
                                        : nullptr;
  }
  finish_copies();

  Warp attention;
  int busy_warps = 0;
#pragma unroll 1
  for (int round = 0; lister.has_round(round, at); ++round) {
    const int count = lister.list(round, at, entries, counts);
    if (lister.has_round(round + 1, at)) lister.fetch(round + 1);
    busy_warps = larger<int>(busy_warps, smaller<int>(warps, ceil_div(count, Warp::kEntries)));
#pragma unroll 1
    for (int first = warp * Warp::kEntries; first < count; first += warps * Warp::kEntries) {
      attention.attend(entries + first, count - first, queries, rows, to_value, head_vectors,
                       shape.scale);
    }
  }
  if (p.appends && at.valid && split == 0 && tile.first_member == 0)
    append<T, kVectors>(p, shape, tile, at);
  __syncthreads();
  if (warp < busy_warps) attention.store(partials + warp * shape.rows * kStride, shape.rows);
  __syncthreads();

  for_each_result<T>(p, shape, tile, kSize, [&](int row, int column, T* out) {
    Partial all =
        Partial::merged(partials + row * kStride, kSize, column, busy_warps, shape.rows * kStride);
    if (!at.valid) all.total = NAN;
    if (shape.splits.value == 1) return all.finish(out);
    float* kept =
        shape.partials + (int64_t{blockIdx.x} * shape.rows + row) * (p.size + kPartialExtra);
    store_aligned(kept + column, all.sums);
    if (column == 0) kept[p.size] = all.max, kept[p.size + 1] = all.total;
  });
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads, 1)
    merge_splits(const __grid_constant__ Attention p,
                 const __grid_constant__ AttentionShape shape) {
  const int splits = shape.splits.value, stride = p.size + kPartialExtra;
  const float* partials = shape.partials + int64_t{blockIdx.x} * splits * shape.rows * stride;
  for_each_result<T>(
      p, shape, QueryTile(shape, blockIdx.x), p.size, [&](int row, int column, T* out) {
        Partial::merged(partials + row * stride, p.size, column, splits, shape.rows * stride)
            .finish(out);
      });
}

template <class T, int kSize>
cudaError_t launch_sized(const Attention& p, const AttentionShape& shape, int64_t tiles,
                         cudaStream_t stream) {
  const int64_t blocks = tiles * shape.splits.value;
  const int64_t partial_bytes = shape.rows * (kSize + kPartialExtra) * sizeof(float);
  // As many warps as lets all blocks run at once.
  const int64_t fitting = kMaxWarps<kSize> / ceil_div(blocks, multiprocessors());
  const int warps = std::min(std::max<int64_t>(fitting, 2), 72 * 1024 / partial_bytes);
  const int64_t listing_bytes = kQueryRows * WarpAttention<T, kSize>::kQueryStride * kVectorBytes +
                                kCandidates * warps * kWarpSize * sizeof(Entry);
  const Grid grid{blocks, warps * kWarpSize, std::max(listing_bytes, warps * partial_bytes)};
  JAXOPS_TRY(run(attend<T, kSize>, grid, stream, p, shape));
  if (shape.splits.value == 1) return cudaSuccess;
  const int threads = round_up(shape.rows * p.size / 4, kWarpSize);
  return run(merge_splits<T>, {tiles, threads}, stream, p, shape);
}

int64_t distance(const void* from, const void* to) {
  return reinterpret_cast<intptr_t>(to) - reinterpret_cast<intptr_t>(from);
}

}  // namespace

cudaError_t launch(const Attention& p, Workspace workspace, cudaStream_t stream) {
  JAXOPS_TRY(copy_unless_aliased(p.keys, p.old_keys, p.cache_bytes(), stream));
  JAXOPS_TRY(copy_unless_aliased(p.values, p.old_values, p.cache_bytes(), stream));
  const int64_t positions = int64_t{p.prompt} + p.capacity;
  const AttentionPlan plan(p.calls * p.items * p.heads, p.beams, p.group, p.size, positions,
                           byte_width(p.type));
  if (plan.blocks * p.size == 0) return cudaSuccess;
  const int available = std::min(multiprocessors(), 256);
  if (!attention_has_kernel(p.size, positions, byte_width(p.type)) ||
      workspace.bytes < plan.workspace_bytes(available)) {
    return cudaErrorInvalidValue;
  }
  const AttentionShape shape{.splits = Divisor<uint32_t>(plan.splits(available)),
                             .tiles = Divisor<uint32_t>(plan.tiles),
                             .member_tiles = Divisor<uint32_t>(plan.member_tiles),
                             .heads = Divisor<uint32_t>(p.heads),
                             .items = Divisor<uint32_t>(p.items),
                             .tile_members = Divisor<uint32_t>(plan.tile_members),
                             .tile_beams = static_cast<int>(plan.tile_beams),
                             .beams_log2 = ceil_log2(plan.tile_beams),
                             .rows = static_cast<int>(plan.rows()),
                             .scale = static_cast<float>(p.scale),
                             .to_value = {distance(p.prompt_keys, p.prompt_values),
                                          distance(p.keys, p.values), p.size * byte_width(p.type)},
                             .partials = reinterpret_cast<float*>(workspace.data)};
  return visit_narrow_float(p.type, [&]<class T>(T) {
    const auto sized = p.size <= 64    ? launch_sized<T, 64>
                       : p.size <= 128 ? launch_sized<T, 128>
                                       : launch_sized<T, 256>;
    return sized(p, shape, plan.blocks, stream);
  });
}

}  // namespace jaxops::cuda
