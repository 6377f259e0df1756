// Fills an array with rows taken from another. Work is divided by output bytes, and every write
// is a whole vector whatever the width of a row.
#pragma once

#include "cuda/vector.cuh"

namespace jaxops::cuda {

constexpr int kCopyThreads = 256;

// For each thread. A vector made of narrower units already has several loads in flight.
template <class Unit>
constexpr int kCopyVectors = sizeof(Unit) == kVectorBytes ? 2 : 1;

template <class Index>
constexpr Index kNoRow = ~Index{0};

// `Unit` is the widest type that divides a row. `source_row` maps an output row to a row of
// `source`, or to kNoRow for `fill`.
template <class Unit, class Index, class SourceRow>
__device__ __forceinline__ Vector<Unit> assemble_vector(const Unit* source, SourceRow source_row,
                                                        Divisor<Index> width, Index first,
                                                        Index size, Vector<Unit> fill) {
  constexpr int kUnits = Vector<Unit>::kSize;
  const auto [row, column] = width.divide(first);
  if (kUnits == 1 || column + 2 * kUnits <= width.value) {
    const Index from = source_row(row);
    if (from == kNoRow<Index>) return fill;
    const Unit* start = source + (from * width.value + column);
    return kUnits == 1 ? load_aligned(start) : load_unaligned(start);
  }
  Vector<Unit> vector = fill;
#pragma unroll
  for (int u = 0; u < kUnits; ++u) {
    const auto [unit_row, unit_column] = width.divide(smaller<Index>(first + u, size - 1));
    const Index from = source_row(unit_row);
    if (from != kNoRow<Index>) vector.element[u] = source[from * width.value + unit_column];
  }
  return vector;
}

template <class Unit, class Index, class SourceRow>
__global__ void __launch_bounds__(kCopyThreads)
    copy_rows(const Unit* __restrict__ source, Unit* __restrict__ out, SourceRow source_row,
              Divisor<Index> width, Index size, Vector<Unit> fill) {
  constexpr int kUnits = Vector<Unit>::kSize, kStep = kCopyThreads * kUnits;
  constexpr int kVectors = kCopyVectors<Unit>;
  const Index first = Index{blockIdx.x} * (kVectors * kStep) + threadIdx.x * kUnits;
  Vector<Unit> vectors[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const Index at = smaller<Index>(first + v * kStep, size - 1);
    vectors[v] = assemble_vector(source, source_row, width, at, size, fill);
  }
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const Index at = first + v * kStep;
    if (at + kUnits <= size) {
      *reinterpret_cast<Vector<Unit>*>(out + at) = vectors[v];
    } else if constexpr (kUnits > 1) {
#pragma unroll
      for (int u = 0; u < kUnits; ++u) {
        if (at + u < size) out[at + u] = vectors[v].element[u];
      }
    }
  }
}

// Calls `visit` with the widest type, up to a vector, whose size divides `row_bytes`.
template <class Visit>
auto visit_unit(int64_t row_bytes, Visit visit) {
  if (row_bytes % kVectorBytes == 0) return visit(Bytes16{});
  return visit_width(row_bytes & -row_bytes, visit);
}

// `make_source_row(Index)` builds the row map for the index type that the sizes call for.
template <class MakeSourceRow>
cudaError_t launch_copy_rows(const void* source, int64_t source_rows, void* out, int64_t rows,
                             int64_t row_bytes, Bytes16 fill, MakeSourceRow make_source_row,
                             cudaStream_t stream) {
  if (rows == 0 || row_bytes == 0) return cudaSuccess;
  return visit_unit(row_bytes, [&]<class Unit>(Unit) {
    const int64_t width = row_bytes / sizeof(Unit);
    return visit_index(std::max(rows, source_rows) * width, [&]<class Index>(Index index) {
      auto source_row = make_source_row(index);
      const int64_t blocks =
          ceil_div(rows * row_bytes, kCopyVectors<Unit> * kCopyThreads * kVectorBytes);
      return run(copy_rows<Unit, Index, decltype(source_row)>, {blocks, kCopyThreads}, stream,
                 static_cast<const Unit*>(source), static_cast<Unit*>(out), source_row,
                 Divisor<Index>(width), static_cast<Index>(rows * width),
                 bit_cast<Vector<Unit>>(fill));
    });
  });
}

}  // namespace jaxops::cuda
