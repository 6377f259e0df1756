// Scans the counts into tables of where sequences start, and finds rows in such tables.
//
// Rows are counted through all items. Each item ends with an entry for its padding, and one more
// entry ends the whole, so a table is sorted and a batch is no different from one item.
#pragma once

#include "core/sequence_expand.h"
#include "cuda/expansion_plans.h"
#include "cuda/vector.cuh"

namespace jaxops::cuda {

constexpr int kScanThreads = 256;

template <class Index>
struct LayoutTables {
  Index* starts;           // in the result
  Index* sources;          // in x; null if each row is a sequence
  Index* index = nullptr;  // the entry under every 2^index_log2-th row of the result
  int index_log2 = 0;
  bool spans_items = true;  // or else each item's entries count from 0, and none ends the whole
};

struct ScanShape {
  Sequences sequences;
  Divisor<uint32_t> spans;
  int32_t span_size;
  SpanSummary* summaries;  // [items, spans]
};

// The last of entries [low, high] that `starts_by`, or `low`.
template <class Index, class StartsBy>
__device__ __forceinline__ Index find_entry(Index low, Index high, StartsBy starts_by) {
#pragma unroll 1
  while (low < high) {
    const Index middle = (low + high + 1) / 2;
    if (starts_by(middle)) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

// Up to `size` of one item's entries from `begin` on, as a block works through them. Sequences are
// numbered from `begin`.
class SpanScan {
  static constexpr int kPerThread = SequencePlan::kScanStep / kScanThreads;

 public:
  __device__ SpanScan(const Sequences& sequences, int64_t item, int32_t begin, int32_t size)
      : s_(sequences),
        item_(item),
        begin_(begin),
        entries_(smaller<int64_t>(size, s_.entries() - begin)),
        sequences_(smaller(size, s_.count - begin)),
        repeats_(s_.repeats + item * s_.count + begin),
        offsets_(s_.offsets + item * s_.entries() + begin) {}

  // Where in the item its sequences end, as far as this span shows.
  __device__ __forceinline__ int32_t find_end() const {
    int32_t end = s_.count;
    if (!s_.offsets) return end;
#pragma unroll 8
    for (int32_t i = threadIdx.x; i < sequences_; i += kScanThreads)
      end = smaller(end, length(i) < 0 ? begin_ + i : end);
    return over_block(end, [](int32_t a, int32_t b) { return smaller(a, b); });
  }

  __device__ __forceinline__ SpanSummary summarize() const {
    SpanSummary summary{0, 0, find_end()};
    const int32_t live = smaller(sequences_, summary.end - begin_);
#pragma unroll 1
    for (int32_t step = 0; step < live; step += SequencePlan::kScanStep) {
      for_each_size(step, live, [&](int, int32_t times, uint64_t size) {
        summary.rows += size;
        summary.most_times = larger(summary.most_times, times);
      });
      summary.rows = smaller<uint64_t>(summary.rows, s_.total_rows);
    }
    summary.rows = over_block(summary.rows, [](uint64_t a, uint64_t b) { return a + b; });
    summary.most_times =
        over_block(summary.most_times, [](int32_t a, int32_t b) { return larger(a, b); });
    return summary;
  }

  // `rows` is what earlier spans expand to, and `end` is where the item's sequences end.
  // `staged` is shared memory that transposes between coalesced accesses and a thread's neighbours.
  template <class Index>
  __device__ __forceinline__ void write(uint64_t rows, int32_t end, LayoutTables<Index> tables,
                                        Index* staged) const {
    __shared__ uint64_t warp_totals[kScanThreads / kWarpSize];
    Index* spread = staged + threadIdx.x + threadIdx.x / kWarpSize;
    Index* own = staged + threadIdx.x * kPerThread + threadIdx.x * kPerThread / kWarpSize;
    constexpr int kSpread = kScanThreads + kScanThreads / kWarpSize;
    const int64_t first_entry = item_ * s_.entries() + begin_;
    const Index total = s_.total_rows, base = tables.spans_items ? item_ * total : 0;
    const int32_t live = smaller(sequences_, end - begin_);
#pragma unroll 1
    for (int32_t step = 0; step < entries_; step += SequencePlan::kScanStep) {
      const Index first_row = base + smaller<uint64_t>(rows, total);
      for_each_size(step, live, [&](int e, int32_t, uint64_t size) { spread[e * kSpread] = size; });
      __syncthreads();
      Index sizes[kPerThread], mine = 0;
#pragma unroll
      for (int e = 0; e < kPerThread; ++e) mine = smaller<Index>(mine + (sizes[e] = own[e]), total);
      Index start = smaller<uint64_t>(sum_lower_threads<uint64_t>(mine, warp_totals, rows), total);
#pragma unroll
      for (int e = 0; e < kPerThread; ++e) {
        own[e] = base + start;
        start = smaller<Index>(start + sizes[e], total);
      }
      rows = smaller<uint64_t>(rows, total);
      __syncthreads();
      const int32_t first = step + threadIdx.x;
      Index* starts = tables.starts + first_entry + first;
#pragma unroll
      for (int e = 0; e < kPerThread; ++e) {
        if (first + e * kScanThreads < entries_) starts[e * kScanThreads] = spread[e * kSpread];
      }
      if (tables.index) {
        const uint32_t last = smaller(entries_ - step, SequencePlan::kScanStep) - 1;
        const Index end_row = base + (step + last == sequences_ ? total : rows),
                    spacing = Index{1} << tables.index_log2;
        for (Index row = ((first_row + spacing - 1) & -spacing) + threadIdx.x * spacing;
             row < end_row; row += kScanThreads * spacing) {
          const uint32_t entry = find_entry<uint32_t>(
              0, last, [&](uint32_t i) { return staged[i + i / kWarpSize] <= row; });
          tables.index[row >> tables.index_log2] = first_entry + step + entry;
        }
        __syncthreads();
      }
      if (!tables.sources) continue;
      int32_t offsets[kPerThread];
#pragma unroll
      for (int e = 0; e < kPerThread; ++e)
        offsets[e] = offsets_[smaller(first + e * kScanThreads, live)];
      Index* sources = tables.sources + first_entry + first;
#pragma unroll
      for (int e = 0; e < kPerThread; ++e) {
        if (first + e * kScanThreads < entries_)
          sources[e * kScanThreads] = static_cast<Index>(item_) * s_.rows + s_.clamped(offsets[e]);
      }
    }
    if (tables.spans_items && threadIdx.x == 0 && item_ == s_.items - 1 && entries_ > sequences_) {
      tables.starts[first_entry + entries_] = s_.items * s_.total_rows;
      if (tables.sources) tables.sources[first_entry + entries_] = s_.items * s_.rows;
    }
  }

  template <class T, class Combine>
  __device__ __forceinline__ static T over_block(T value, Combine combine) {
    __shared__ T of_warps[kScanThreads / kWarpSize];
    value = reduce_lanes(value, kWarpSize, combine);
    if (lane_id() == 0) of_warps[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    return reduce_lanes(of_warps[lane_id() % (kScanThreads / kWarpSize)], kScanThreads / kWarpSize,
                        combine);
  }

 private:
  __device__ __forceinline__ int32_t length(int32_t i) const {
    return s_.clamped(offsets_[i + 1]) - s_.clamped(offsets_[i]);
  }

  // Visits this thread's sequences of a step. Those from `live` on are empty.
  template <class Visit>
  __device__ __forceinline__ void for_each_size(int32_t step, int32_t live, Visit visit) const {
    const int32_t first = step + threadIdx.x;
    int32_t times[kPerThread];
#pragma unroll
    for (int e = 0; e < kPerThread; ++e)
      times[e] = first + e * kScanThreads < live ? repeats_[first + e * kScanThreads] : 0;
    if (!s_.offsets || step >= live) {
      const int32_t most = smaller<int64_t>(s_.total_rows, INT32_MAX);
#pragma unroll
      for (int e = 0; e < kPerThread; ++e)
        visit(e, times[e], s_.expanded_size(smaller(times[e], most), 1));
      return;
    }
    int32_t lengths[kPerThread];
#pragma unroll
    for (int e = 0; e < kPerThread; ++e)
      lengths[e] = length(smaller(first + e * kScanThreads, live - 1));
#pragma unroll
    for (int e = 0; e < kPerThread; ++e)
      visit(e, times[e], smaller<uint64_t>(s_.expanded_size(times[e], lengths[e]), s_.total_rows));
  }

  const Sequences& s_;
  const int64_t item_;
  const int32_t begin_, entries_, sequences_;
  const int32_t *repeats_, *offsets_;
};

__device__ __forceinline__ SpanScan span_of_block(const ScanShape& shape) {
  const Quotient<uint32_t> block = shape.spans.divide(blockIdx.x);
  return {shape.sequences, block.quotient, static_cast<int32_t>(block.remainder) * shape.span_size,
          shape.span_size};
}

static __global__ void __launch_bounds__(kScanThreads)
    summarize_spans(const __grid_constant__ ScanShape shape) {
  const SpanSummary summary = span_of_block(shape).summarize();
  if (threadIdx.x == 0) shape.summaries[blockIdx.x] = summary;
}

template <class Index>
__global__ void __launch_bounds__(kScanThreads)
    write_layout(const __grid_constant__ ScanShape shape, const LayoutTables<Index> tables) {
  const SpanScan scan = span_of_block(shape);
  const uint32_t span = shape.spans.divide(blockIdx.x).remainder;
  int32_t last = shape.sequences.count;
  uint64_t rows = 0;
  if (shape.spans.value == 1) {
    last = scan.find_end();
  } else {
    const SpanSummary* summaries = shape.summaries + (blockIdx.x - span);
    if (shape.sequences.offsets) {
      for (uint32_t i = threadIdx.x; i <= span; i += kScanThreads)
        last = smaller(last, summaries[i].end);
      last = SpanScan::over_block(last, [](int32_t a, int32_t b) { return smaller(a, b); });
    }
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < span; i += kScanThreads)
      rows += i * shape.span_size < last ? summaries[i].rows : 0;
    rows = SpanScan::over_block(rows, [](uint64_t a, uint64_t b) { return a + b; });
  }
  __shared__ Index staged[SequencePlan::kScanStep + SequencePlan::kScanStep / kWarpSize];
  scan.write(rows, last, tables, staged);
}

// Takes the tables from the workspace, unless `tables` already has its own.
template <class Index>
cudaError_t lay_out(const Sequences& s, const SequencePlan& plan, Carver& carver,
                    LayoutTables<Index>& tables, cudaStream_t stream,
                    SpanSummary** summaries = nullptr) {
  const ScanShape shape{s, Divisor<uint32_t>(plan.spans()), static_cast<int32_t>(plan.span_size()),
                        carver.take<SpanSummary>(s.items * plan.summary_bytes())};
  Index *starts = carver.take<Index>(s.items * plan.table_bytes()),
        *sources = carver.take<Index>(s.items * plan.table_bytes());
  Index* index = plan.index_bytes() ? carver.take<Index>(s.items * plan.index_bytes()) : nullptr;
  if (!tables.starts) tables = {starts, s.offsets ? sources : nullptr, index, plan.index_log2()};
  const Grid grid{s.items * plan.spans(), kScanThreads};
  if (summaries) *summaries = plan.spans() > 1 ? shape.summaries : nullptr;
  if (plan.spans() > 1) JAXOPS_TRY(run(summarize_spans, grid, stream, shape));
  return run(write_layout<Index>, grid, stream, shape, tables);
}

}  // namespace jaxops::cuda
