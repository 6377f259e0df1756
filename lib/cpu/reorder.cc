#include <algorithm>
#include <memory>
#include <vector>

#include "cpu/run.h"

namespace jaxops::cpu {

void run(const Reorder& p, const Threads& threads) {
  if (p.bytes() == 0) return;
  if (p.rows != p.old_rows) memcpy(p.rows, p.old_rows, p.bytes());
  // Rows are taken a piece at a time, so that the pieces of all beams stay in the cache.
  const int64_t piece_bytes = std::min(p.row_bytes, int64_t{1} << (p.beams > 32 ? 10 : 13));
  const int64_t pieces = ceil_div(p.row_bytes, piece_bytes);
  const double cost = p.beams * (5 + 0.05 * piece_bytes);
  threads.for_ranges(p.families() * pieces, cost, [&](int64_t begin, int64_t end) {
    const auto saved = std::make_unique_for_overwrite<char[]>(p.beams * piece_bytes);
    std::vector<char> changes(p.beams), is_saved(p.beams);
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t family = piece / pieces, offset = piece % pieces * piece_bytes;
      const int64_t bytes = std::min(piece_bytes, p.row_bytes - offset);
      const int32_t* parents = p.parents_of(family);
      const auto row = [&](int64_t beam) {
        return p.rows + (family * p.beams + beam) * p.row_bytes + offset;
      };
      for (int32_t beam = 0; beam < p.beams; ++beam) {
        const int32_t parent = p.in_range(parents[beam]);
        changes[beam] = parent != beam && memcmp(row(beam), row(parent), bytes) != 0;
        is_saved[beam] = false;
      }
      // Beams are written in order, so a parent needs saving only for a later child.
      for (int32_t beam = 0; beam < p.beams; ++beam) {
        const int32_t parent = p.in_range(parents[beam]);
        if (!changes[beam] || parent > beam || !changes[parent] || is_saved[parent]) continue;
        memcpy(&saved[parent * piece_bytes], row(parent), bytes);
        is_saved[parent] = true;
      }
      for (int32_t beam = 0; beam < p.beams; ++beam) {
        if (!changes[beam]) continue;
        const int32_t parent = p.in_range(parents[beam]);
        memcpy(row(beam), is_saved[parent] ? &saved[parent * piece_bytes] : row(parent), bytes);
      }
    }
  });
}

}  // namespace jaxops::cpu
