#include <algorithm>
#include <vector>

#include "cpu/rows.h"
#include "cpu/run.h"

namespace jaxops::cpu {
namespace {

// Long rows are shared among threads in pieces of this size.
constexpr int64_t kPieceBytes = 1 << 16;

// Copies `bytes` at `offset` in each of output rows [begin, end).
template <class Size>
void copy_rows(const Gather& p, int64_t begin, int64_t end, int64_t offset, Size bytes) {
  const RowPicks picks = p.picks;
  const int64_t row_bytes = p.row_bytes;
  const auto copy_wide_row = simd_kernels().copy_wide_row;
  char* out = static_cast<char*>(p.out) + begin * row_bytes + offset;
  for (int64_t table = begin / picks.m; begin < end; ++table) {
    const char* rows = static_cast<const char*>(p.table) + table * picks.n * row_bytes + offset;
    const int64_t to_index = (table / picks.outer - table) * picks.m;
    for (const int64_t stop = std::min(end, (table + 1) * picks.m); begin < stop; ++begin) {
      const int64_t row = picks.row(begin + to_index);
      if (row >= 0 && bytes >= kWideRowBytes) {
        copy_wide_row(out, rows + row * row_bytes, bytes);
      } else if (row >= 0) [[likely]] {
        copy_row(out, rows + row * row_bytes, bytes);
      } else {
        repeat_pattern(out, bytes, reinterpret_cast<const char*>(&p.fill), sizeof(p.fill), 0);
      }
      out += row_bytes;
    }
  }
}

// Many tables of narrow rows share an item's picks, which are checked once. Returns false, having
// copied nothing, if one is out of range.
template <class Size>
bool copy_tables(const Gather& p, int64_t begin, int64_t end, Size bytes) {
  const RowPicks picks = p.picks;
  std::vector<int64_t> rows(picks.m);
  for (int64_t pick = 0, first = begin / picks.outer * picks.m; pick < picks.m; ++pick) {
    if ((rows[pick] = picks.row(first + pick)) < 0) return false;
  }
  const char* table = static_cast<const char*>(p.table) + begin * picks.n * bytes;
  char* out = static_cast<char*>(p.out) + begin * picks.m * bytes;
  for (; begin < end; ++begin, table += picks.n * bytes) {
#pragma GCC unroll 4
    for (const int64_t row : rows) copy_row(out, table + row * bytes, bytes), out += bytes;
  }
  return true;
}

void run_by_tables(const Gather& p, const Threads& threads) {
  const RowPicks& picks = p.picks;
  const double cost = picks.m * (0.4 + 0.05 * p.row_bytes);
  threads.for_ranges(picks.items * picks.outer, cost, [&](int64_t begin, int64_t end) {
    for (int64_t stop; begin < end; begin = stop) {
      stop = std::min(end, (begin / picks.outer + 1) * picks.outer);
      visit_row_bytes(p.row_bytes, [&](auto bytes) {
        if (!copy_tables(p, begin, stop, bytes))
          copy_rows(p, begin * picks.m, stop * picks.m, 0, bytes);
      });
    }
  });
}

}  // namespace

void run(const Gather& p, const Threads& threads) {
  if (p.row_bytes * p.picks.m == 0) return;
  if (p.picks.outer >= 64 && p.row_bytes <= 64) return run_by_tables(p, threads);
  const int64_t rows = p.picks.items * p.picks.outer * p.picks.m;
  const int64_t pieces = ceil_div(p.row_bytes, kPieceBytes);
  const double cost = 1 + 0.05 * p.row_bytes / pieces;
  threads.for_ranges(rows * pieces, cost, [&](int64_t begin, int64_t end) {
    if (pieces == 1)
      return visit_row_bytes(p.row_bytes, [&](auto bytes) { copy_rows(p, begin, end, 0, bytes); });
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t row = piece / pieces, offset = piece % pieces * kPieceBytes;
      copy_rows(p, row, row + 1, offset, std::min(kPieceBytes, p.row_bytes - offset));
    }
  });
}

}  // namespace jaxops::cpu
