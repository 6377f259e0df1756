// Turns short rows into the columns of a softmax tile, and back.
#pragma once

#include "cpu/simd.h"
#include "cpu/simd_math.h"

namespace jaxops::cpu {
namespace {

// One square of vectors, whose rows are `from_stride` and then `to_stride` apart.
template <class Float>
JAXOPS_INLINE void transpose_square(const Float* from, int64_t from_stride, Float* to,
                                    int64_t to_stride) {
  using Floats = Batch<Float>;
  constexpr int kSize = Floats::size;
  static_assert(kSize <= kTransposeSlack);
  Floats rows[kSize], zipped[kSize];
#pragma GCC unroll 16
  for (int i = 0; i < kSize; ++i)
    rows[i].data = Floats::load_unaligned(from + i * from_stride).data;
#pragma GCC unroll 4
  for (int round = 1; round < kSize; round *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < kSize / 2; ++i) {
      zipped[2 * i].data = zip<false>(rows[i], rows[i + kSize / 2]).data;
      zipped[2 * i + 1].data = zip<true>(rows[i], rows[i + kSize / 2]).data;
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSize; ++i) rows[i].data = zipped[i].data;
  }
#pragma GCC unroll 16
  for (int i = 0; i < kSize; ++i) rows[i].store_unaligned(to + i * to_stride);
}

// For the shortest rows, a square would be nearly all waste. The compiler finds their shuffles.
template <bool kToColumns, int kRow = 4, class Float>
JAXOPS_INLINE bool transpose_short(const Float* __restrict from, int64_t n, Float* __restrict to) {
  if constexpr (kRow > 1) {
    if (n < kRow) return transpose_short<kToColumns, kRow - 1>(from, n, to);
  }
  if (n > kRow) return false;
  for (int c = 0; c < kSoftmaxWidth; ++c) {
    for (int j = 0; j < kRow; ++j) {
      const int in_rows = c * kRow + j, in_tile = j * kSoftmaxWidth + c;
      to[kToColumns ? in_tile : in_rows] = from[kToColumns ? in_rows : in_tile];
    }
  }
  return true;
}

template <class Float>
[[gnu::flatten]] void rows_to_columns(const Float* rows, int64_t n, Float* tile) {
  if (transpose_short<true>(rows, n, tile)) return;
  for (int64_t j = 0; j < n; j += Batch<Float>::size) {
    for (int c = 0; c < kSoftmaxWidth; c += Batch<Float>::size)
      transpose_square(rows + c * n + j, n, tile + j * kSoftmaxWidth + c, kSoftmaxWidth);
  }
}

// A row's last vector spills into the next row, so it is written before that row's first.
template <class Float>
[[gnu::flatten]] void columns_to_rows(const Float* tile, int64_t n, Float* rows) {
  if (transpose_short<false>(tile, n, rows)) return;
  constexpr int64_t kSize = Batch<Float>::size;
  for (int64_t j = (n - 1) / kSize * kSize; j >= 0; j -= kSize) {
    for (int c = 0; c < kSoftmaxWidth; c += kSize)
      transpose_square(tile + j * kSoftmaxWidth + c, kSoftmaxWidth, rows + c * n + j, n);
  }
}

}  // namespace
}  // namespace jaxops::cpu
