// Fills an array with rows taken from another. Work is divided by output bytes, and every write
// is a whole vector whatever the width of a row.
#pragma once

#include "cuda/vector.cuh"

namespace jaxops::cuda {

constexpr int kCopyThreads = 256;

// For each thread and round. A vector of the narrowest units already has many loads in flight.
template <class Unit>
constexpr int kCopyVectors = sizeof(Unit) >= 4 ? 2 : 1;

template <class Index>
constexpr Index kNoRow = ~Index{0};

template <class Unit, class Index>
struct RowCopy {
  const Unit* source;
  Unit* out;
  // An output row is one or more copies of a source row. Both count the widest unit that fits.
  Divisor<Index> width, source_width;
  Index size;
  int rounds;  // of vectors for each thread
  Vector<Unit> fill;

  // The commonest rows that are narrower than a vector, without the divisions.
  template <class RowMap>
  __device__ __forceinline__ Vector<Unit> assemble_scalars(const RowMap& map, Index first) const {
    Vector<Unit> vector = fill;
#pragma unroll
    for (int u = 0; u < vector.kSize; ++u) {
      const Index from = map.source_row(smaller<Index>(first + u, size - 1));
      if (from != kNoRow<Index>) vector.element[u] = source[from];
    }
    return vector;
  }

  template <class RowMap>
  __device__ __forceinline__ Vector<Unit> assemble(const RowMap& map, Index first) const {
    constexpr int kUnits = Vector<Unit>::kSize;
    if constexpr (kUnits == 4 && sizeof(Index) == 4) {
      if (width.value == 1) return assemble_scalars(map, first);
    }
    const auto [row, column] = width.divide(first);
    const Index period = source_width.value;
    Index from = map.source_row(row),
          phase = period == width.value ? column : source_width.divide(column).remainder;
    Vector<Unit> vector = fill;
    if (column + kUnits <= width.value) {
      if (from == kNoRow<Index>) return fill;
      const Unit* start = source + from * period;
      if (kUnits == 1) return load_aligned(start + phase);
      if (period == 1) {
        const Unit unit = *start;
#pragma unroll
        for (Unit& each : vector.element) each = unit;
      } else if (kUnits > 4 && phase + 2 * kUnits <= period) {
        return load_unaligned(start + phase);
      } else {
#pragma unroll
        for (Unit& each : vector.element)
          each = start[phase], phase = phase + 1 == period ? 0 : phase + 1;
      }
      return vector;
    }
    if constexpr (requires { map.rows_in_order(row); }) {
      if (column + kUnits <= uint64_t{map.rows_in_order(row)} * width.value) {
        Index into = column;
#pragma unroll
        for (Unit& each : vector.element) {
          each = source[from * period + phase];
          phase = phase + 1 == period ? 0 : phase + 1;
          if (++into == width.value) into = 0, ++from;
        }
        return vector;
      }
    }
    // The vector spans rows. Its units are found independently, so their loads overlap. The rare
    // forms are not unrolled, which would compile the row map many more times.
#pragma unroll(kUnits <= 8 && sizeof(Index) == 4 ? kUnits : 1)
    for (int u = 0; u < kUnits; ++u) {
      const Index own =
          u ? map.source_row(width.divide(smaller<Index>(first + u, size - 1)).quotient) : from;
      if (own != kNoRow<Index>) vector.element[u] = source[own * period + phase];
      phase = phase + 1 == period ? 0 : phase + 1;
    }
    return vector;
  }
};

// A row map gives each output row's source row, or kNoRow for the fill. The whole block calls its
// `for_rows(first, last)` once, and then asks what that returns. If that has `rows_in_order(row)`,
// it says how many rows from there on have sources that follow one another.
template <class Unit, class Index, class RowMap>
__global__ void __launch_bounds__(kCopyThreads)
    copy_rows(const __grid_constant__ RowCopy<Unit, Index> copy,
              const __grid_constant__ RowMap shared_map) {
  constexpr int kVectors = kCopyVectors<Unit>, kStep = kCopyThreads * Vector<Unit>::kSize;
  const Index block_size = copy.rounds * kVectors * kStep, begin = blockIdx.x * block_size;
  const Index end = smaller<Index>(begin + block_size, copy.size);
  const auto& map =
      shared_map.for_rows(copy.width.divide(begin).quotient, copy.width.divide(end - 1).quotient);
#pragma unroll 1
  for (Index first = begin + threadIdx.x * Vector<Unit>::kSize; first < end;
       first += kVectors * kStep) {
    Vector<Unit> vectors[kVectors];
#pragma unroll
    for (int v = 0; v < kVectors; ++v)
      vectors[v] = copy.assemble(map, smaller<Index>(first + v * kStep, end - 1));
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const Index at = first + v * kStep;
      if (at < end) store_up_to(copy.out + at, vectors[v], end - at);
    }
  }
}

// A small copy finishes soonest with a thread for each unit. It suits a map that needs no start.
template <class Unit, class RowMap>
__global__ void __launch_bounds__(kCopyThreads)
    copy_units(const __grid_constant__ RowCopy<Unit, uint32_t> copy,
               const __grid_constant__ RowMap map) {
  const uint32_t i = global_thread<uint32_t>();
  if (i >= copy.size) return;
  const auto [row, column] = copy.width.divide(i);
  const uint32_t from = map.source_row(row), phase = copy.source_width.divide(column).remainder;
  copy.out[i] = from == kNoRow<uint32_t> ? copy.fill.element[0]
                                         : copy.source[from * copy.source_width.value + phase];
}

// Calls `visit` with the widest type, up to a vector, whose size divides `row_bytes`.
template <class Visit>
auto visit_unit(int64_t row_bytes, Visit visit) {
  if (row_bytes % kVectorBytes == 0) return visit(Bytes16{});
  return visit_width(row_bytes & -row_bytes, visit);
}

struct RowCopyShape {
  const void* source;
  void* out;
  int64_t rows, row_bytes;  // of the output, and of a source row
  int64_t most_rows;        // the largest number that the row map counts to
  int64_t times = 1;        // that an output row holds its source row
  int rounds = 1;           // more for a row map with a costly start
  Bytes16 fill = {};
};

// `with_map(Index, launch)` calls `launch(map)` with a row map for that index type.
template <class WithMap>
cudaError_t launch_copy_rows(const RowCopyShape& shape, WithMap with_map, cudaStream_t stream) {
  if (shape.rows == 0 || shape.row_bytes == 0) return cudaSuccess;
  return visit_unit(shape.row_bytes, [&]<class Unit>(Unit) {
    const int64_t source_width = shape.row_bytes / sizeof(Unit), width = source_width * shape.times;
    const int64_t blocks = ceil_div(shape.rows * shape.times * shape.row_bytes,
                                    kCopyVectors<Unit> * kCopyThreads * kVectorBytes);
    const int rounds = std::clamp<int64_t>(blocks / (16 * multiprocessors()), 1, shape.rounds);
    return visit_index(
        std::max(shape.rows, shape.most_rows) * width, [&]<class Index>(Index index) {
          const RowCopy<Unit, Index> copy{static_cast<const Unit*>(shape.source),
                                          static_cast<Unit*>(shape.out),
                                          Divisor<Index>(width),
                                          Divisor<Index>(source_width),
                                          static_cast<Index>(shape.rows * width),
                                          rounds,
                                          bit_cast<Vector<Unit>>(shape.fill)};
          return with_map(index, [&]<class RowMap>(const RowMap& map, int64_t shared_bytes = 0) {
            if constexpr (sizeof(Index) == 4 && requires { map.source_row(index); }) {
              if (copy.size <= few_elements())
                return run(copy_units<Unit, RowMap>, Grid::covering(copy.size, kCopyThreads),
                           stream, copy, map);
            }
            return run(copy_rows<Unit, Index, RowMap>,
                       {ceil_div(blocks, rounds), kCopyThreads, shared_bytes}, stream, copy, map);
          });
        });
  });
}

}  // namespace jaxops::cuda
