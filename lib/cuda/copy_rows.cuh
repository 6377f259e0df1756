// Fills an array with rows taken from another. Work is divided by output bytes, and writes are
// whole vectors whatever the width of a row.
//
// A row map's `find(row)` gives a cursor, whose `source` is that output row's source row, or kNoRow
// for the fill. Its `advance(cursor)` moves to the next output row. It may also have
// `sources_from<N>(row)`, for N rows from a multiple of 4.
#pragma once

#include "cuda/vector.cuh"

namespace jaxops::cuda {

constexpr int kCopyThreads = 256;

// For each thread. A vector of the narrowest units already has many loads in flight.
template <class Unit>
constexpr int kCopyVectors = sizeof(Unit) >= 4 ? 2 : 1;

template <class Index>
constexpr Index kNoRow = ~Index{0};

template <class Unit, class Index>
struct RowCopy {
  static constexpr int kUnits = Vector<Unit>::kSize;

  const Unit* source;
  Unit* out;
  // An output row is one or more copies of a source row. Both count the widest unit that fits.
  Divisor<Index> width, source_width;
  Index size;
  bool streams;
  Vector<Unit> fill;

  template <class RowMap>
  __device__ __forceinline__ Unit unit_at(const RowMap& map, Index i) const {
    const auto [row, column] = width.divide(i);
    const Index from = map.find(row).source, phase = source_width.divide(column).remainder;
    return from == kNoRow<Index> ? fill.element[0] : source[from * source_width.value + phase];
  }

  // Writes units [begin, end), as one of kTeam threads.
  template <int kTeam, int kVectors, class RowMap>
  __device__ __forceinline__ void write(const RowMap& map, Index begin, Index end,
                                        uint32_t member) const {
    constexpr int kStep = kTeam * kUnits;
    const Index whole_begin = smaller<Index>((begin + kUnits - 1) / kUnits * kUnits, end),
                whole_end = larger<Index>(end / kUnits * kUnits, whole_begin);
    // The units around the whole vectors take a thread each.
    const Index edge =
        begin + member + (begin + member < whole_begin ? 0 : whole_end - whole_begin);
    const bool has_edge = kUnits > 1 && edge < end;
    Unit edge_unit;
    if (has_edge) edge_unit = unit_at(map, edge);
#pragma unroll 1
    for (Index first = whole_begin + member * kUnits; first < whole_end;
         first += kVectors * kStep) {
      Vector<Unit> vectors[kVectors];
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        if (first + v * kStep < whole_end) vectors[v] = vector_at(map, first + v * kStep);
      }
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        if (first + v * kStep >= whole_end) break;
        store_aligned(out + first + v * kStep, vectors[v], streams);
      }
    }
    if (has_edge) out[edge] = edge_unit;
  }

 private:
  template <class RowMap>
  __device__ __forceinline__ Vector<Unit> vector_at(const RowMap& map, Index first) const {
    // The rare forms are not unrolled, which would compile the row map many more times.
    constexpr bool kCommon = kUnits <= 8 && sizeof(Index) == 4;
    if constexpr (kCommon && kUnits >= 4) {
      if (width.value == 1) {
        if constexpr (requires { map.template sources_from<kUnits>(first); }) {
          const auto sources = map.template sources_from<kUnits>(first);
          const Index* next = sources.element;
          return across_rows<true>(*next, 0, 0, 1, 1, [&] { return *++next; });
        } else {
          auto cursor = map.find(first);
          return across_rows<true>(cursor.source, 0, 0, 1, 1,
                                   [&] { return map.advance(cursor), cursor.source; });
        }
      }
    }
    const auto [row, column] = width.divide(first);
    const Index period = source_width.value,
                phase = period == width.value ? column : source_width.divide(column).remainder;
    auto cursor = map.find(row);
    const Index from = cursor.source;
    const bool in_one_row = kUnits == 1 || column + kUnits <= width.value;
    // Among narrow rows, so many vectors span two that a warp is faster if all act as if they did.
    if (kUnits == 1 || (in_one_row && width.value >= 8 * kUnits)) return within_row(from, phase);
    if (kUnits == 2 || width.value + 1 >= kUnits) {
      if (!in_one_row) map.advance(cursor);
      return across_rows<true>(from, column, phase, width.value, period,
                               [&] { return cursor.source; });
    }
    return across_rows<kCommon>(from, column, phase, width.value, period,
                                [&] { return map.advance(cursor), cursor.source; });
  }

  __device__ __forceinline__ Vector<Unit> within_row(Index from, Index phase) const {
    if (from == kNoRow<Index>) return fill;
    const Index period = source_width.value;
    const Unit* start = source + from * period;
    if (kUnits == 1) return load_aligned(start + phase);
    Vector<Unit> vector;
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

  template <bool kUnrolled, class NextSource>
  __device__ __forceinline__ Vector<Unit> across_rows(Index from, Index column, Index phase,
                                                      Index row_width, Index period,
                                                      NextSource next_source) const {
    Vector<Unit> vector = fill;
#pragma unroll(kUnrolled ? kUnits : 1)
    for (int u = 0; u < kUnits; ++u) {
      if (u > 0) {
        phase = phase + 1 == period ? 0 : phase + 1;
        if (++column == row_width) column = 0, from = next_source();
      }
      if (from != kNoRow<Index>) vector.element[u] = source[from * period + phase];
    }
    return vector;
  }
};

template <class Unit, int kVectors>
constexpr int kBlockUnits = kCopyThreads * kVectors * Vector<Unit>::kSize;

template <int kVectors, class Unit, class Index, class RowMap>
__global__ void __launch_bounds__(kCopyThreads)
    copy_rows(const __grid_constant__ RowCopy<Unit, Index> copy,
              const __grid_constant__ RowMap map) {
  const Index begin = Index{blockIdx.x} * kBlockUnits<Unit, kVectors>;
  copy.template write<kCopyThreads, kVectors>(
      map, begin, smaller<Index>(begin + kBlockUnits<Unit, kVectors>, copy.size), threadIdx.x);
}

// A small copy finishes soonest with a thread for each unit.
template <class Unit, class RowMap>
__global__ void __launch_bounds__(kCopyThreads)
    copy_units(const __grid_constant__ RowCopy<Unit, uint32_t> copy,
               const __grid_constant__ RowMap map) {
  const uint32_t i = global_thread<uint32_t>();
  if (i < copy.size) copy.out[i] = copy.unit_at(map, i);
}

struct RowCopyShape {
  const void* source;
  void* out;
  int64_t rows, row_bytes;  // of the output, and of a source row
  int64_t most_rows;        // the largest number that the row map counts to
  int64_t times = 1;        // that an output row holds its source row
  bool rereads = true;      // the source, which is then worth keeping in the cache
  Bytes16 fill = {};
};

// Calls `launch` with a RowCopy of the widest unit, up to a vector, whose size divides a row's.
template <class Launch>
cudaError_t with_row_copy(const RowCopyShape& shape, Launch launch) {
  if (shape.rows == 0 || shape.row_bytes == 0) return cudaSuccess;
  const auto with_unit = [&]<class Unit>(Unit) {
    const int64_t source_width = shape.row_bytes / sizeof(Unit), width = source_width * shape.times;
    return visit_index(std::max(shape.rows, shape.most_rows) * width, [&]<class Index>(Index) {
      return launch(
          RowCopy<Unit, Index>{static_cast<const Unit*>(shape.source),
                               static_cast<Unit*>(shape.out), Divisor<Index>(width),
                               Divisor<Index>(source_width), static_cast<Index>(shape.rows * width),
                               shape.rereads && outgrows_cache(shape.rows * width * sizeof(Unit)),
                               bit_cast<Vector<Unit>>(shape.fill)});
    });
  };
  if (shape.row_bytes % kVectorBytes == 0) return with_unit(Bytes16{});
  return visit_width(shape.row_bytes & -shape.row_bytes, with_unit);
}

template <int kVectors, class Unit, class Index, class RowMap>
cudaError_t launch_in_vectors(const RowCopy<Unit, Index>& copy, const RowMap& map,
                              cudaStream_t stream) {
  return run(copy_rows<kVectors, Unit, Index, RowMap>,
             {ceil_div(copy.size, kBlockUnits<Unit, kVectors>), kCopyThreads}, stream, copy, map);
}

template <class Unit, class Index, class RowMap>
cudaError_t launch_copy(const RowCopy<Unit, Index>& copy, const RowMap& map, cudaStream_t stream) {
  if constexpr (sizeof(Index) == 4) {
    if (copy.size <= few_elements())
      return run(copy_units<Unit, RowMap>, Grid::covering(copy.size, kCopyThreads), stream, copy,
                 map);
    if (copy.size <= 4 * few_elements()) return launch_in_vectors<1>(copy, map, stream);
  }
  return launch_in_vectors<kCopyVectors<Unit>>(copy, map, stream);
}

}  // namespace jaxops::cuda
