#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "cpu/rows.h"
#include "cpu/run.h"

namespace jaxops::cpu {
namespace {

// Long rows are shared among threads in equal pieces of about this size, or down to half of it.
constexpr int64_t kPieceBytes = 1 << 16;
constexpr int64_t kShortRowBytes = 64;
constexpr int kCheckedTogether = 32;
// More would not stay in the L1 cache.
constexpr int64_t kMostOffsets = 4096;

// Calls `visit(size of a row, copy)`, so that no row has to choose how to copy `bytes`. Those are a
// whole row, or a piece of a long one.
template <class Visit>
void visit_copy(int64_t row_bytes, int64_t bytes, Visit visit) {
  visit_row_bytes(row_bytes, [&]<class Size>(Size size) {
    // A short row of any size takes two moves that overlap, and no call.
    const auto by_ends = [&]<int64_t kHead, int64_t kTail = kHead>() {
      visit(size, [last = bytes - kTail](char* to, const char* from) {
        memcpy(to, from, kHead);
        memcpy(to + last, from + last, kTail);
      });
    };
    if constexpr (std::is_integral_v<Size>) {
      if (bytes >= kWideRowBytes) {
        return visit(size, [bytes, copy = simd_kernels().copy_wide_row](
                               char* to, const char* from) { copy(to, from, bytes); });
      }
      if (bytes < 4) return by_ends.template operator()<2>();
      if (bytes < 8) return by_ends.template operator()<4>();
      if (bytes < 16) return by_ends.template operator()<8>();
      if (bytes < 32) return by_ends.template operator()<16>();
      if (bytes <= 48) return by_ends.template operator()<32, 16>();
      if (bytes < kShortRowBytes) return by_ends.template operator()<48, 16>();
    }
    visit(size, [size](char* to, const char* from) { memcpy(to, from, size); });
  });
}

// Whether the next few indices can be used as they are. It tests signs alone, which vectorises.
template <class Index>
bool are_plain_rows(const Index* indices, int64_t n) {
  using Unsigned = std::make_unsigned_t<Index>;
  Unsigned signs = 0;
  for (int b = 0; b < kCheckedTogether; ++b) signs |= indices[b] | (Unsigned(n - 1) - indices[b]);
  return static_cast<Index>(signs) >= 0;
}

// Stops at an index that is out of range, and returns how many rows it copied.
template <class Index, class Size, class Copy>
[[gnu::noinline]] int64_t copy_picked(const RowPicks picks, std::span<const Index> indices,
                                      const char* table, Size row_bytes, char* out, Copy copy) {
  const int64_t count = indices.size();
  int64_t i = 0;
  for (; i + kCheckedTogether <= count && are_plain_rows(&indices[i], picks.n);
       i += kCheckedTogether) {
#pragma GCC unroll 8
    for (int b = 0; b < kCheckedTogether; ++b, out += row_bytes)
      copy(out, table + indices[i + b] * row_bytes);
  }
#pragma GCC unroll 2
  for (; i < count; ++i, out += row_bytes) {
    const int64_t row = picks.row_named<int64_t>(indices[i]);
    if (row < 0) return i;
    copy(out, table + row * row_bytes);
  }
  return count;
}

template <class Index, class Size, class Copy>
void copy_rows(const Gather& p, const Index* indices, int64_t begin, int64_t end, int64_t offset,
               int64_t bytes, Size row_bytes, Copy copy) {
  const RowPicks& picks = p.picks;
  const char* fill = reinterpret_cast<const char*>(&p.fill);
  char* out = static_cast<char*>(p.out) + offset;
  for (int64_t table = begin / picks.m; begin < end; ++table) {
    const char* rows = static_cast<const char*>(p.table) + table * picks.n * row_bytes + offset;
    const int64_t to_index = (table / picks.outer - table) * picks.m;
    for (const int64_t stop = std::min(end, (table + 1) * picks.m); begin < stop;) {
      const std::span rest(indices + (begin + to_index), stop - begin);
      begin += copy_picked(picks, rest, rows, row_bytes, out + begin * row_bytes, copy);
      if (begin < stop) repeat_pattern(out + begin++ * row_bytes, bytes, fill, sizeof(p.fill), 0);
    }
  }
}

// Copies `bytes` at `offset` in each of output rows [begin, end).
void copy_rows(const Gather& p, int64_t begin, int64_t end, int64_t offset, int64_t bytes) {
  visit_copy(p.row_bytes, bytes, [&](auto row_bytes, auto copy) {
    const auto with = [&]<class Index>(Index) {
      copy_rows(p, static_cast<const Index*>(p.picks.indices.data), begin, end, offset, bytes,
                row_bytes, copy);
    };
    p.picks.indices.wide ? with(int64_t{}) : with(int32_t{});
  });
}

template <class Offsets, class Size, class Copy>
[[gnu::noinline]] void copy_offsets(const Offsets offsets, const char* table, int64_t table_bytes,
                                    int64_t tables, Size row_bytes, char* out, Copy copy) {
  for (; tables > 0; --tables, table += table_bytes) {
#pragma GCC unroll 4
    for (const int64_t offset : offsets) copy(out, table + offset), out += row_bytes;
  }
}

// Many tables of narrow rows share an item's picks, which are checked once.
void copy_tables(const Gather& p, int64_t begin, int64_t end) {
  const RowPicks& picks = p.picks;
  std::vector<int64_t> offsets(picks.m);
  for (int64_t pick = 0, first = begin / picks.outer * picks.m; pick < picks.m; ++pick) {
    offsets[pick] = picks.row(first + pick) * p.row_bytes;
    if (offsets[pick] < 0) return copy_rows(p, begin * picks.m, end * picks.m, 0, p.row_bytes);
  }
  const int64_t table_bytes = picks.n * p.row_bytes;
  const char* table = static_cast<const char*>(p.table) + begin * table_bytes;
  char* out = static_cast<char*>(p.out) + begin * picks.m * p.row_bytes;
  visit_copy(p.row_bytes, p.row_bytes, [&](auto row_bytes, auto copy) {
    visit_constant<1, 2, 3, 4>(picks.m, [&]<class Count>(Count) {
      if constexpr (std::is_integral_v<Count>) {
        copy_offsets(std::span(offsets), table, table_bytes, end - begin, row_bytes, out, copy);
      } else {
        // So few stay in registers.
        std::array<int64_t, Count::value> held;
        std::ranges::copy(offsets, held.begin());
        copy_offsets(held, table, table_bytes, end - begin, row_bytes, out, copy);
      }
    });
  });
}

void run_by_tables(const Gather& p, const Threads& threads) {
  const RowPicks& picks = p.picks;
  const double cost = picks.m * (0.4 + 0.05 * p.row_bytes);
  threads.for_ranges(picks.items * picks.outer, cost, [&](int64_t begin, int64_t end) {
    for (int64_t stop; begin < end; begin = stop) {
      stop = std::min(end, (begin / picks.outer + 1) * picks.outer);
      copy_tables(p, begin, stop);
    }
  });
}

}  // namespace

void run(const Gather& p, const Threads& threads) {
  if (p.row_bytes * p.picks.m == 0) return;
  if (p.picks.outer >= 64 && p.picks.m <= kMostOffsets && p.row_bytes <= kShortRowBytes)
    return run_by_tables(p, threads);
  const int64_t rows = p.picks.items * p.picks.outer * p.picks.m;
  const int64_t pieces = ceil_div(p.row_bytes, kPieceBytes);
  // A piece starts at a whole copy of the fill.
  const auto offset = [&](int64_t piece) {
    return std::min(round_up(p.row_bytes * piece / pieces, sizeof(p.fill)), p.row_bytes);
  };
  const double cost = 0.5 + 0.05 * p.row_bytes / pieces;
  threads.for_ranges(rows * pieces, cost, [&](int64_t begin, int64_t end) {
    if (pieces == 1) return copy_rows(p, begin, end, 0, p.row_bytes);
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t row = piece / pieces, index = piece % pieces;
      copy_rows(p, row, row + 1, offset(index), offset(index + 1) - offset(index));
    }
  });
}

}  // namespace jaxops::cpu
