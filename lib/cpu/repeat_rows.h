// Repeats each of many consecutive rows, for expand.
#pragma once

#include "cpu/rows.h"

namespace jaxops::cpu {

// Copies by moves of kMove bytes, each overwriting the excess of the one before. So it leaves the
// last few rows, and returns how many it took. A move holds kHeld copies of a row.
template <int64_t kMove, int64_t kHeld, class Size, class Times>
int64_t repeat_by_long_moves(char* out, const char* row, int64_t rows, Size bytes, Times times) {
  const int64_t taken = std::max<int64_t>(rows - ceil_div(kMove, bytes), 0),
                moves = ceil_div(times, kHeld);
  for (int64_t i = 0; i < taken; ++i, row += bytes, out += times * bytes) {
    char held[kHeld][kMove / kHeld];
    for (auto& copy : held) memcpy(copy, row, sizeof(copy));
    for (int64_t move = 0; move < moves; ++move) memcpy(out + move * kHeld * bytes, held, kMove);
  }
  return taken;
}

// Returns how many rows it took, which is none where `repeat_row` is faster.
template <class Size, class Times>
int64_t repeat_short_rows(char* out, const char* row, int64_t rows, Size bytes, Times times) {
  int64_t taken = 0;
  if constexpr (std::is_integral_v<Size>) {
    if (bytes * times >= 2048) return 0;
    const int64_t move = bytes < 16 ? ceil_pow2(bytes) : round_up(bytes, 16);
    visit_constant<4, 8, 16, 32, 48, 64, 80, 96, 112, 128>(move, [&]<class Move>(Move) {
      if constexpr (!std::is_integral_v<Move>)
        taken = repeat_by_long_moves<Move::value, 1>(out, row, rows, bytes, times);
    });
  } else if constexpr (Size::value < 16 && (std::is_integral_v<Times> || 16 % Size::value != 0)) {
    if (bytes * times < 256)
      taken = repeat_by_long_moves<16, 16 / Size::value>(out, row, rows, bytes, times);
  }
  return taken;
}

inline void repeat_rows(char* out, const char* row, int64_t rows, int64_t row_bytes,
                        int64_t copies) {
  if (copies == 3 && row_bytes <= 8 && row_bytes == ceil_pow2(row_bytes)) {
    return visit_width(row_bytes, [=]<class Bits>(Bits) {
      width_kernels<Bits>().triple(reinterpret_cast<const Bits*>(row), rows,
                                   reinterpret_cast<Bits*>(out));
    });
  }
  visit_row_bytes(row_bytes, [=](auto bytes) {
    visit_constant<2, 3, 4>(copies, [=](auto times) {
      for (int64_t i = repeat_short_rows(out, row, rows, bytes, times); i < rows; ++i)
        repeat_row(out + i * times * bytes, row + i * bytes, bytes, times);
    });
  });
}

}  // namespace jaxops::cpu
