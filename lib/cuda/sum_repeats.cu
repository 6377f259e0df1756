// The transpose of sequence_expand: each row's copies, added in a fixed order (see SequencePlan).
#include "cuda/launch.h"
#include "cuda/search.cuh"
#include "cuda/sequence_bounds.cuh"

namespace jaxops::cuda {
namespace {

constexpr int kThreads = 256, kFoldLog2 = SequencePlan::kFoldLog2, kFold = SequencePlan::kFold;

template <class Index>
struct Sequence {
  Index start, length, times, cut;  // `cut` rows of one more copy precede the result's end
};

// A thread sums N neighbouring columns. Level 0 is the expanded rows, and the others are folds.
template <class T, int N, class Index>
struct Copies {
  using Sum = Vector<Real<T>, N>;

  SequenceBounds<Index> bounds;
  Divisor<Index> packs;
  Index total_rows;
  uint32_t count, rows;
  const Vector<T, N>* expanded;
  int folds;
  Sum* folded[8];

  __device__ Index first_entry(Index item) const { return item * (count + 1); }

  // `entry` counts through all items, and is not the one after an item's last sequence.
  __device__ __forceinline__ Sequence<Index> sequence(Index entry) const {
    const Index start = bounds.starts[entry], size = bounds.starts[entry + 1] - start;
    const Index length = bounds.sources ? bounds.sources[entry + 1] - bounds.sources[entry] : 1;
    if (length <= 1) return {start, 1, size, 0};
    return {start, length, size / length, size % length};
  }

  __device__ Index position(int level, Index item, Index row, Index column) const {
    return (item * (total_rows >> level * kFoldLog2) + row) * packs.value + column;
  }

  // Adds `count` units of a level, `step` apart.
  template <int kBatch>
  __device__ __forceinline__ void add(Sum& sum, int level, Index first, Index step,
                                      int32_t count) const {
    const auto add_from = [&](const auto* source) {
#pragma unroll 1
      for (int32_t left = count; left > 0; left -= kBatch, first += kBatch * step) {
        const auto* from = advanced(source, first);
        std::remove_cvref_t<decltype(*source)> batch[kBatch] = {};
#pragma unroll
        for (int b = 0; b < kBatch; ++b) {
          if (b < left) batch[b] = from[uint64_t{step} * b];
        }
#pragma unroll
        for (int b = 0; b < kBatch; ++b) add_to(sum, batch[b]);
      }
    };
    if (level == 0) {
      add_from(expanded);
    } else {
      add_from(folded[level]);
    }
  }
};

template <class T, int N, class Index>
__global__ void __launch_bounds__(kThreads)
    fold_copies(const __grid_constant__ Copies<T, N, Index> copies, int level,
                Divisor<uint32_t> item_blocks) {
  const int shift = level * kFoldLog2;
  const auto [item, block] = item_blocks.divide(blockIdx.x);
  if (uint64_t{copies.bounds.most_times[item]} >> shift == 0) return;
  const Index size = (copies.total_rows >> shift) * copies.packs.value,
              first = copies.first_entry(item);
  for (Index i = Index{block} * kThreads + threadIdx.x; i < size;
       i += item_blocks.value * kThreads) {
    const auto [row, column] = copies.packs.divide(i);
    const Index last_row = ((row + 1) << shift) - 1;
    const uint32_t entry = search_alone<8>(0, copies.count - 1, [&](uint32_t each) {
      return copies.bounds.starts[first + each] <= last_row;
    });
    const Sequence<Index> sequence = copies.sequence(first + entry);
    const Index into = row - (sequence.start >> shift),
                part = (sequence.times >> shift) * sequence.length;
    if (into >= part) continue;
    Vector<Real<T>, N> sum{};
    const Index first_row = (sequence.start >> (shift - kFoldLog2)) + into;
    copies.template add<N == 1 ? 32 : 8>(sum, level - 1,
                                         copies.position(level - 1, item, first_row, column),
                                         part * copies.packs.value, kFold);
    copies.folded[level][copies.position(level, item, row, column)] = sum;
  }
}

// Row `into` of a sequence.
template <class T, int N, class Index>
__device__ __forceinline__ Vector<Real<T>, N> sum_of_row(const Copies<T, N, Index>& copies,
                                                         Index item, Sequence<Index> sequence,
                                                         Index packs, Index into, Index column) {
  constexpr int kBatch = N == 1 ? 8 : 4;
  const Index step = sequence.length * packs;
  Index start = sequence.start, times = sequence.times, extra = into < sequence.cut;
  Vector<Real<T>, N> sum{};
  // The commonest case of the loop below.
  if (times < kFold) {
    copies.template add<kBatch>(sum, 0, copies.position(0, item, start + into, column), step,
                                times + extra);
    return sum;
  }
  // At each level, the copies that the next one did not fold.
#pragma unroll 1
  for (int level = 0; times > 0; ++level, start >>= kFoldLog2, extra = 0) {
    const Index left = level == copies.folds ? times : times % kFold;
    const Index first_row = start + (times - left) * sequence.length + into;
    copies.template add<kBatch>(sum, level, copies.position(level, item, first_row, column), step,
                                left + extra);
    times = (times - left) >> kFoldLog2;
  }
  return sum;
}

template <class T, int N, class Index>
__global__ void __launch_bounds__(kThreads)
    sum_copies(const __grid_constant__ Copies<T, N, Index> copies, Divisor<uint32_t> item_blocks,
               uint32_t block_size, Vector<T, N>* out) {
  const auto [item, block] = item_blocks.divide(blockIdx.x);
  const Index size = copies.rows * copies.packs.value, first = copies.first_entry(item);
  const Index begin = Index{block} * block_size, end = smaller<Index>(begin + block_size, size);
  const uint32_t* sources = copies.bounds.sources ? copies.bounds.sources + first : nullptr;
  const auto starts_by = [=](uint32_t row) {
    return [=](uint32_t entry) { return sources[entry] <= row; };
  };
  // The block's first and last sequences.
  __shared__ uint32_t range[2];
  if (sources) {
    for (uint32_t side = threadIdx.x / kWarpSize; side < 2; side += blockDim.x / kWarpSize) {
      const uint32_t row = copies.packs.divide(side ? end - 1 : begin).quotient;
      const uint32_t entry = search_with_lanes(copies.count, 1, starts_by(row));
      if (lane_id() == 0) range[side] = entry;
    }
    __syncthreads();
  }
#pragma unroll 1
  for (Index i = begin + threadIdx.x; i < end; i += blockDim.x) {
    const auto [row, column] = copies.packs.divide(i);
    const uint32_t entry = sources ? search_alone<2>(range[0], range[1], starts_by(row)) : row;
    Sequence<Index> sequence = copies.sequence(first + entry);
    const Index into = sources ? row - sources[entry] : 0;
    // Rows outside the offsets belong to no sequence.
    if (into >= sequence.length) sequence.times = sequence.cut = 0;
    out[item * size + i] = narrow_all<T>(
        sum_of_row<T, N, Index>(copies, item, sequence, copies.packs.value, into, column).element);
  }
}

// Writing and reading the bounds of single scalars would cost as much as the result, so a warp
// scans its own tile.
template <class T, class Index>
__global__ void __launch_bounds__(kTileThreads)
    sum_scalars(const __grid_constant__ Copies<T, 1, Index> copies,
                const __grid_constant__ TileTable<Index> table, Divisor<uint32_t> item_blocks,
                T* out) {
  __shared__ Index starts_of_warps[kTileWarps][kTileEntries + 1];
  const auto [item, block] = item_blocks.divide(blockIdx.x);
  const uint32_t warp = threadIdx.x / kWarpSize, tile = block * kTileWarps + warp;
  LaneSequences<Index> own(table.sequences, item, tile);
  const ItemStarts<Index> tile_starts = table.of_item(item);
  if (tile >= table.tiles) return;
  own.place(tile_starts[tile].expanded, copies.total_rows);
  if (own.starts[kLaneEntries] > own.starts[0])
    prefetch(copies.expanded + (item * copies.total_rows + own.starts[0]));
  // Neighbouring lanes then take neighbouring rows.
  Index* starts = starts_of_warps[warp];
#pragma unroll
  for (int e = 0; e < kLaneEntries; ++e) starts[lane_id() * kLaneEntries + e] = own.starts[e];
  if (lane_id() == kWarpSize - 1) starts[kTileEntries] = own.starts[kLaneEntries];
  __syncwarp();
  const uint32_t rows = smaller<uint32_t>(copies.rows - tile * kTileEntries, kTileEntries);
  out += Index{item} * copies.rows + tile * kTileEntries;
#pragma unroll 1
  for (uint32_t row = lane_id(); row < rows; row += kWarpSize) {
    const Sequence<Index> sequence{starts[row], 1, starts[row + 1] - starts[row], 0};
    out[row] = narrow<T>(sum_of_row<T, 1, Index>(copies, item, sequence, 1, 0, 0).element[0]);
  }
}

template <class T, int N, class Index>
cudaError_t launch_typed(const SumRepeats& p, const SequencePlan& plan, Carver carver,
                         cudaStream_t stream) {
  const Sequences& s = p.sequences;
  const int64_t packs = p.row_size / N;
  Copies<T, N, Index> copies{.bounds = {carver.take<Index>(s.items * 2 * plan.bound_bytes()),
                                        carver.take<uint32_t>(s.items * plan.bound_bytes())},
                             .packs = Divisor<Index>(packs),
                             .total_rows = static_cast<Index>(s.total_rows),
                             .count = static_cast<uint32_t>(s.count),
                             .rows = static_cast<uint32_t>(s.rows),
                             .expanded = static_cast<const Vector<T, N>*>(p.expanded),
                             .folds = plan.folds()};
  copies.bounds.most_times = copies.bounds.sources + s.items * s.entries();
  if (!s.offsets) copies.bounds.sources = nullptr;
  for (int level = 1; level <= copies.folds; ++level)
    copies.folded[level] = carver.take<Vector<Real<T>, N>>(s.items * plan.fold_bytes(level));
  TileTable<Index> table(s);
  JAXOPS_TRY(measure_tiles(table, table.item_blocks(), carver, stream));
  const bool has_scalars = p.row_size == 1 && !s.offsets;
  if (!has_scalars || copies.folds)
    JAXOPS_TRY(find_bounds(table, copies.bounds, has_scalars ? kFold : 0, stream));
  for (int level = 1; level <= copies.folds; ++level) {
    const int64_t folded = (s.total_rows >> level * kFoldLog2) * packs;
    const int64_t blocks =
        std::min(ceil_div(folded, kThreads), ceil_div(8 * multiprocessors(), s.items));
    JAXOPS_TRY(run(fold_copies<T, N, Index>, {s.items * blocks, kThreads}, stream, copies, level,
                   Divisor<uint32_t>(blocks)));
  }
  if constexpr (N == 1) {
    if (has_scalars)
      return run(sum_scalars<T, Index>, {s.items * table.item_blocks(), table.threads()}, stream,
                 copies, table, Divisor<uint32_t>(table.item_blocks()), static_cast<T*>(p.out));
  }
  const int64_t size = s.rows * packs;
  const int threads = std::min<int64_t>(round_up(size, kWarpSize), kThreads);
  const int rounds = std::clamp<int64_t>(s.items * size / (2 * few_elements()), 1,
                                         s.offsets && packs < kWarpSize ? 4 : 1);
  const int64_t blocks = ceil_div(size, rounds * threads);
  return run(sum_copies<T, N, Index>, {s.items * blocks, threads}, stream, copies,
             Divisor<uint32_t>(blocks), rounds * threads, static_cast<Vector<T, N>*>(p.out));
}

}  // namespace

cudaError_t launch(const SumRepeats& p, Workspace workspace, cudaStream_t stream) {
  const Sequences& s = p.sequences;
  if (s.items * s.rows * p.row_size == 0) return cudaSuccess;
  if (s.count == 0)
    return cudaMemsetAsync(p.out, 0, s.items * s.rows * p.row_size * byte_width(p.type), stream);
  const SequencePlan plan{s.count, s.total_rows, p.row_size * std::max(byte_width(p.type), 4)};
  if (workspace.bytes < s.items * plan.item_bytes()) return cudaErrorInvalidValue;
  const Carver carver{workspace.data};
  const int64_t most =
      s.items * std::max<int64_t>({s.rows, s.total_rows, s.entries()}) * p.row_size;
  return visit_float(p.type, [&]<class T>(T) {
    constexpr int kPack = Vector<T>::kSize;
    // 64-bit indices are too rare to compile the vector form for.
    return visit_index(most, [&]<class Index>(Index) {
      if constexpr (sizeof(Index) == 4) {
        if (p.row_size % kPack == 0) return launch_typed<T, kPack, Index>(p, plan, carver, stream);
      }
      return launch_typed<T, 1, Index>(p, plan, carver, stream);
    });
  });
}

}  // namespace jaxops::cuda
