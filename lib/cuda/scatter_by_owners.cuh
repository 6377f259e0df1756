// The transpose of a small gather, in one launch. A block owns some rows and columns of the result,
// reads all the picks, and adds up its own terms in shared memory.
#pragma once

#include <optional>

#include "cuda/fixed_point.cuh"

namespace jaxops::cuda {

constexpr int kOwnedCells = 4096;
// Picks for each thread.
constexpr int kFewScanned = 4, kMostScanned = 16;

struct OwnedShape {
  Divisor<uint32_t> row_blocks, column_blocks, outer;
  uint32_t rows;  // of a block
  int columns_log2;
  FixedPoint format;
};

// Shared memory adds only 32 bits atomically.
__device__ __forceinline__ void add_with_carry(uint32_t& low, uint32_t& high, uint64_t term) {
  const uint32_t added = term, sum = atomicAdd(&low, added) + added;
  atomicAdd(&high, uint32_t(term >> 32) + (sum < added));
}

template <class T, class Signed, int kScanned>
__global__ void __launch_bounds__(kMaxThreads)
    scatter_by_owners(const __grid_constant__ ScatterAdd p,
                      const __grid_constant__ OwnedShape shape) {
  const auto [strip, row_block] = shape.row_blocks.divide(blockIdx.x);
  const auto [table, column_block] = shape.column_blocks.divide(strip);
  const uint32_t m = p.picks.m, n = p.picks.n, row_size = p.row_size;
  const uint32_t first_row = row_block * shape.rows, rows = smaller(shape.rows, n - first_row);
  // A thread keeps to one column.
  const uint32_t own_column = threadIdx.x & ((1u << shape.columns_log2) - 1),
                 column = (column_block << shape.columns_log2) + own_column,
                 first = threadIdx.x >> shape.columns_log2, step = blockDim.x >> shape.columns_log2;
  const auto cell_of = [&](uint32_t row) { return (row << shape.columns_log2) + own_column; };

  const Signed* indices =
      static_cast<const Signed*>(p.picks.indices.data) + shape.outer.divide(table).quotient * m;
  const T* updates = static_cast<const T*>(p.updates) + table * m * row_size + column;
  const uint32_t picks = column < row_size ? m : 0;
  Signed named[kScanned];
  T terms[kScanned];
#pragma unroll
  for (int i = 0; i < kScanned; ++i) {
    const uint32_t pick = first + i * step;
    named[i] = pick < picks ? indices[pick] : n;
    if (kScanned <= kFewScanned && pick < picks) terms[i] = updates[pick * row_size];
  }

  const uint32_t cells = rows << shape.columns_log2;
  uint32_t *largest = reinterpret_cast<uint32_t*>(dynamic_shared_memory()), *low = largest + cells,
           *high = low + cells;
#pragma unroll 1
  for (uint32_t cell = threadIdx.x; cell < cells; cell += blockDim.x)
    largest[cell] = low[cell] = high[cell] = 0;
  uint32_t own_rows[kScanned];
#pragma unroll
  for (int i = 0; i < kScanned; ++i) {
    own_rows[i] = uint32_t(p.picks.row_named(named[i])) - first_row;
    // Among many terms, few are this block's.
    if (kScanned > kFewScanned && own_rows[i] < rows)
      terms[i] = updates[(first + i * step) * row_size];
  }

  // A thread combines its consecutive terms for one cell, so that a much-picked row queues less.
  const auto accumulate = [&]<class Total>(Total total, auto add, auto flush) {
    __syncthreads();
    uint32_t row = rows;
#pragma unroll
    for (int i = 0; i < kScanned; ++i) {
      if (own_rows[i] >= rows) continue;
      if (row != own_rows[i] && row < rows) flush(cell_of(row), total), total = 0;
      row = own_rows[i];
      total = add(cell_of(row), total, widen(terms[i]));
    }
    if (row < rows) flush(cell_of(row), total);
  };
  accumulate(
      uint32_t{}, [](uint32_t, uint32_t bits, float x) { return larger(bits, magnitude_bits(x)); },
      [&](uint32_t cell, uint32_t bits) { atomicMax(largest + cell, bits); });
  accumulate(
      int64_t{},
      [&](uint32_t cell, int64_t sum, float x) {
        return sum + shape.format.encode(x, largest[cell]);
      },
      [&](uint32_t cell, int64_t sum) { add_with_carry(low[cell], high[cell], sum); });
  __syncthreads();

  if (column >= row_size) return;
  T* out = static_cast<T*>(p.table) + (table * n + first_row) * row_size + column;
#pragma unroll 1
  for (uint32_t row = first; row < rows; row += step) {
    const uint32_t cell = cell_of(row);
    const uint64_t sum = uint64_t{high[cell]} << 32 | low[cell];
    out[row * row_size] = narrow<T>(shape.format.decode(sum, largest[cell]));
  }
}

template <class T, class Signed>
auto owners_kernel(int64_t scanned) {
  return scanned == 1             ? scatter_by_owners<T, Signed, 1>
         : scanned <= kFewScanned ? scatter_by_owners<T, Signed, kFewScanned>
                                  : scatter_by_owners<T, Signed, kMostScanned>;
}

// About a term for each thread, or more columns where the blocks would not all run at once.
inline int64_t owned_columns(int64_t tables, int64_t picks, int64_t row_size) {
  const auto can_double = [&](int64_t columns) {
    const bool fills_gpu = tables * ceil_div(row_size, columns) > multiprocessors();
    return columns < std::min<int64_t>(row_size, kWarpSize) &&
           2 * columns * picks <= (fills_gpu ? kMostScanned : 1) * kMaxThreads;
  };
  int64_t columns = 1;
  while (can_double(columns)) columns *= 2;
  return columns;
}

// Returns nothing if another way is faster.
inline std::optional<cudaError_t> try_scatter_by_owners(const ScatterAdd& p, cudaStream_t stream) {
  const RowPicks& picks = p.picks;
  const int64_t tables = picks.items * picks.outer, longest = std::max(picks.m, picks.n);
  if (byte_width(p.type) == 8 || picks.m > kMostScanned * kMaxThreads) return {};
  // The sorted sums move whole vectors of a row.
  if (p.row_size > 1 && tables * longest * p.row_size > 2 * few_elements()) return {};
  const int64_t columns = owned_columns(tables, picks.m, p.row_size);
  const int64_t column_blocks = ceil_div(p.row_size, columns), strips = tables * column_blocks;
  const int64_t wanted_blocks =
      std::min(ceil_div(longest * columns, 256), multiprocessors() / strips);
  const int64_t rows =
      std::min(ceil_div(picks.n, std::max<int64_t>(wanted_blocks, 1)), kOwnedCells / columns);
  const int64_t row_blocks = ceil_div(picks.n, rows), blocks = strips * row_blocks,
                work = std::max(picks.m, rows) * columns;
  if (blocks * std::max<int64_t>(work, kMaxThreads) > 8 * few_elements()) return {};
  const int threads = std::min<int64_t>(round_up(work, kWarpSize), kMaxThreads);
  const OwnedShape shape{.row_blocks = Divisor<uint32_t>(row_blocks),
                         .column_blocks = Divisor<uint32_t>(column_blocks),
                         .outer = Divisor<uint32_t>(picks.outer),
                         .rows = static_cast<uint32_t>(rows),
                         .columns_log2 = ceil_log2(columns),
                         .format = FixedPoint(picks.m)};
  return visit_narrow_float(p.type, [&]<class T>(T) {
    const auto kernel = picks.indices.wide ? owners_kernel<T, int64_t> : owners_kernel<T, int32_t>;
    return run(kernel(ceil_div(picks.m * columns, threads)),
               {blocks, threads, rows * columns * ScatterPlan::kCellBytes}, stream, p, shape);
  });
}

}  // namespace jaxops::cuda
