// Copying and summing rows, for gather, expand and sequence_expand.
#pragma once

#include <algorithm>
#include <type_traits>

#include "cpu/simd.h"

namespace jaxops::cpu {

// Calls `visit` with the number, as a constant if it is one of `kCommon`.
template <int64_t... kCommon, class Visit>
void visit_constant(int64_t number, Visit visit) {
  if (!((number == kCommon && (visit(std::integral_constant<int64_t, kCommon>{}), true)) || ...))
    visit(number);
}

// A constant size turns memcpy into a move or two.
template <class Visit>
void visit_row_bytes(int64_t bytes, Visit visit) {
  visit_constant<1, 2, 4, 8, 12, 16, 32, 64>(bytes, visit);
}

// Fills `bytes` with a pattern of `period` bytes, starting `phase` bytes into it.
inline void repeat_pattern(char* out, int64_t bytes, const char* pattern, int64_t period,
                           int64_t phase) {
  const int64_t head = phase ? std::min(bytes, period - phase) : 0;
  memcpy(out, pattern + phase, head);
  out += head, bytes -= head;
  // Copies double while their source stays in the L1 cache.
  for (int64_t done = 0; done < bytes;) {
    const int64_t size = std::min(period, bytes - done);
    memcpy(out + done, pattern, size);
    done += size;
    if (done < 8192) pattern = out, period = done;
  }
}

// `times` copies of one row.
template <class Size>
JAXOPS_INLINE void repeat_row(char* out, const char* row, Size bytes, int64_t times) {
  if constexpr (!std::is_integral_v<Size>) {
    // Doubling is slow until the pattern is long.
    constexpr int64_t kSeed = larger<int64_t>(32, 1024 / Size::value);
    char held[Size::value];
    memcpy(held, row, bytes);
    for (int64_t i = 0; i < smaller(times, kSeed); ++i) memcpy(out + i * bytes, held, bytes);
    if (times > kSeed)
      repeat_pattern(out + kSeed * bytes, (times - kSeed) * bytes, out, kSeed * bytes, 0);
    return;
  }
  repeat_pattern(out, times * bytes, row, bytes, 0);
}

// Adds `times` rows of `width`, which are `stride` apart, to `sums`.
template <class T>
inline void add_rows(const FloatKernels<T>& kernels, const T* rows, int64_t width, int64_t stride,
                     int64_t times, Real<T>* sums) {
  if (stride == 1 && times >= 32) {
    *sums += kernels.sum_row(rows, times);
  } else if (stride == width && width < 16 && times >= 256) {
    // Sixteen narrow rows make one that is worth a vector.
    Real<T> wide[16 * 16] = {};
    for (int64_t i = 0; i + 16 <= times; i += 16)
      kernels.accumulate(rows + i * width, 16 * width, wide);
    add_rows(float_kernels<Real<T>>(), wide, width, width, 16, sums);
    add_rows(kernels, rows + times / 16 * 16 * width, width, width, times % 16, sums);
  } else if (width >= 8) {
    for (int64_t i = 0; i < times; ++i) kernels.accumulate(rows + i * stride, width, sums);
  } else {
    constexpr int64_t kChunk = 1024;
    for (int64_t begin = 0; begin < times; begin += kChunk) {
      for (int64_t column = 0; column < width; ++column) {
        Real<T> sum = 0;
        for (int64_t i = begin; i < std::min(times, begin + kChunk); ++i)
          sum += widen(rows[i * stride + column]);
        sums[column] += sum;
      }
    }
  }
}

// Writes elements [begin, end) of `out`, a piece at a time. `add(first, size, sums)` adds the terms
// of elements from `first` on to zeroed sums.
template <class T, class Add>
void write_sums(T* out, int64_t begin, int64_t end, Add add) {
  constexpr int64_t kPiece = 2048;
  Real<T> sums[kPiece];
  for (; begin < end; begin += kPiece) {
    const int64_t size = std::min(kPiece, end - begin);
    std::fill_n(sums, size, 0);
    add(begin, size, sums);
    float_kernels<T>().narrow_row(sums, size, out + begin);
  }
}

}  // namespace jaxops::cpu
