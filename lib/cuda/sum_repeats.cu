// The transpose of sequence_expand: each row's copies, added in a fixed order (see SequencePlan).
#include "cuda/launch.h"
#include "cuda/sequence_layout.cuh"

namespace jaxops::cuda {
namespace {

constexpr int kThreads = kScanThreads, kFoldLog2 = SequencePlan::kFoldLog2,
              kFold = SequencePlan::kFold;

// find_entry for a whole warp, which cuts the range 32 ways each round.
template <class Index>
__device__ __forceinline__ Index find_entry_together(const Index* table, Index low, Index high,
                                                     Index row) {
#pragma unroll 1
  while (low < high) {
    const Index step = (high - low + kWarpSize - 1) / kWarpSize,
                probe = low + (lane_id() + 1) * step;
    low += step * __popc(__ballot_sync(kAllLanes, probe <= high && table[probe] <= row));
    high = smaller<Index>(high, low + step - 1);
  }
  return low;
}

// Narrows entries [0, last] to those that hold rows [first_row, last_row], for the whole block.
template <class Index>
__device__ __forceinline__ Vector<Index, 2> find_block_entries(const Index* table, Index last,
                                                               Index first_row, Index last_row) {
  __shared__ Vector<Index, 2> found;
  const uint32_t warp = threadIdx.x / kWarpSize;
  if (warp < 2) {
    const Index entry = find_entry_together<Index>(table, 0, last, warp ? last_row : first_row);
    if (lane_id() == 0) found.element[warp] = entry;
  }
  __syncthreads();
  return found;
}

// A thread sums N neighbouring columns. Level 0 is the expanded rows, and the others are folds.
template <class T, int N, class Index>
struct Copies {
  using Sum = Vector<Real<T>, N>;

  LayoutTables<Index> tables;
  Divisor<Index> per_item, rows, packs;
  Index last_entry;
  const Vector<T, N>* expanded;
  int folds;
  Sum* folded[8];

  struct Sequence {
    Index start, length, times, cut;  // `cut` rows of one more copy precede the result's end
  };

  __device__ __forceinline__ Sequence sequence(Index entry) const {
    const Index start = tables.starts[entry], size = tables.starts[entry + 1] - start;
    if (!tables.sources) return {start, 1, size, 0};
    if (per_item.divide(entry).remainder + 1 == per_item.value) return {start, 1, 0, 0};
    const Index length = tables.sources[entry + 1] - tables.sources[entry];
    if (length <= 1) return {start, 1, size, 0};
    return {start, length, size / length, size % length};
  }

  // Adds `count` rows of a level, `stride` apart.
  __device__ __forceinline__ void add(Sum& sum, int level, Index row, Index stride, Index count,
                                      Index column) const {
    const auto add_from = [&](const auto* source) {
      source += row * packs.value + column;
      const uint64_t step = stride * packs.value;
      constexpr int kBatch = N == 1 ? 8 : 4;
#pragma unroll 1
      for (int32_t left = count; left > 0; left -= kBatch, source += kBatch * step) {
        std::remove_cvref_t<decltype(*source)> batch[kBatch] = {};
#pragma unroll
        for (int b = 0; b < kBatch; ++b) {
          if (b < left) batch[b] = source[b * step];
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
    fold_copies(const __grid_constant__ Copies<T, N, Index> copies, int level, Index size,
                const SpanSummary* summaries, int64_t spans) {
  const int shift = level * kFoldLog2;
  if (summaries) {
    bool needed = false;
#pragma unroll 4
    for (int64_t i = threadIdx.x; i < spans; i += kThreads)
      needed |= int64_t{summaries[i].most_times} >> shift > 0;
    if (!__syncthreads_or(needed)) return;
  }
  for (Index i = global_thread<Index>(); i < size; i += gridDim.x * kThreads) {
    const auto [row, column] = copies.packs.divide(i);
    const auto sequence =
        copies.sequence(find_entry<Index>(0, copies.last_entry, [&, row = row](Index e) {
          return copies.tables.starts[e] >> shift <= row;
        }));
    const Index into = row - (sequence.start >> shift),
                part = (sequence.times >> shift) * sequence.length;
    if (into >= part) continue;
    Vector<Real<T>, N> sum{};
    copies.add(sum, level - 1, (sequence.start >> (shift - kFoldLog2)) + into, part, kFold, column);
    copies.folded[level][i] = sum;
  }
}

template <class T, int N, class Index>
__global__ void __launch_bounds__(kThreads)
    sum_copies(const __grid_constant__ Copies<T, N, Index> copies, Index size, int rounds,
               Vector<T, N>* out) {
  const Index begin = Index{blockIdx.x} * rounds * kThreads,
              end = smaller<Index>(begin + rounds * kThreads, size);
  const Index* sources = copies.tables.sources;
  Vector<Index, 2> range{};
  if (sources)
    range = find_block_entries(sources, copies.last_entry, copies.packs.divide(begin).quotient,
                               copies.packs.divide(end - 1).quotient);
#pragma unroll 1
  for (Index i = begin + threadIdx.x; i < end; i += kThreads) {
    const auto [row, column] = copies.packs.divide(i);
    const Index entry = sources ? find_entry(range.element[0], range.element[1],
                                             [&, row = row](Index e) { return sources[e] <= row; })
                                : row + copies.rows.divide(row).quotient;
    const auto sequence = copies.sequence(entry);
    Vector<Real<T>, N> sum{};
    // The first branch is the commonest case of the second. Rows before the first offset belong to
    // no sequence.
    if (!sources && sequence.times < kFold) {
      copies.add(sum, 0, sequence.start, 1, sequence.times, column);
    } else if (!sources || sources[entry] <= row) {
      const Index into = sources ? row - sources[entry] : 0;
      Index start = sequence.start, times = sequence.times, extra = into < sequence.cut;
      // At each level, the copies that the next one did not fold.
#pragma unroll 1
      for (int level = 0; times + extra > 0; ++level, start >>= kFoldLog2, extra = 0) {
        const Index left = level == copies.folds ? times : times % kFold;
        copies.add(sum, level, start + (times - left) * sequence.length + into, sequence.length,
                   left + extra, column);
        times = (times - left) >> kFoldLog2;
      }
    }
    out[i] = narrow_all<T>(sum.element);
  }
}

template <class T, int N, class Index>
cudaError_t launch_typed(const SumRepeats& p, const SequencePlan& plan, Carver carver,
                         cudaStream_t stream) {
  const Sequences& s = p.sequences;
  const int64_t packs = p.row_size / N, size = s.items * s.rows * packs;
  Copies<T, N, Index> copies{.per_item = Divisor<Index>(s.entries()),
                             .rows = Divisor<Index>(s.rows),
                             .packs = Divisor<Index>(packs),
                             .last_entry = static_cast<Index>(s.items * (s.entries()) - 1),
                             .expanded = static_cast<const Vector<T, N>*>(p.expanded),
                             .folds = plan.folds()};
  SpanSummary* summaries;
  JAXOPS_TRY(lay_out(s, plan, carver, copies.tables, stream, &summaries));
  for (int level = 1; level <= copies.folds; ++level) {
    copies.folded[level] = carver.take<Vector<Real<T>, N>>(s.items * plan.fold_bytes(level));
    const int64_t folded = (s.items * s.total_rows >> level * kFoldLog2) * packs;
    const int64_t blocks = std::min<int64_t>(ceil_div(folded, kThreads), 6 * multiprocessors());
    JAXOPS_TRY(run(fold_copies<T, N, Index>, {blocks, kThreads}, stream, copies, level, folded,
                   summaries, s.items * plan.spans()));
  }
  const int rounds =
      std::clamp<int64_t>(size / kThreads / (16 * multiprocessors()), 1, s.offsets ? 4 : 1);
  return run(sum_copies<T, N, Index>, {ceil_div(size, rounds * kThreads), kThreads}, stream, copies,
             size, rounds, static_cast<Vector<T, N>*>(p.out));
}

}  // namespace

cudaError_t launch(const SumRepeats& p, Workspace workspace, cudaStream_t stream) {
  const Sequences& s = p.sequences;
  if (s.items * s.rows * p.row_size == 0) return cudaSuccess;
  const SequencePlan plan{s.count, s.total_rows, p.row_size * std::max(byte_width(p.type), 4),
                          true};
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
