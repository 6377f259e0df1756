// Each thread owns a range of table rows and adds their updates in order, so the sums do not
// depend on the number of threads.
#include <algorithm>
#include <vector>

#include "cpu/rows.h"
#include "cpu/run.h"

namespace jaxops::cpu {
namespace {

// Rows [begin, end) of some consecutive tables of one item. Several tables come whole.
struct Part {
  int64_t first_table, tables, begin, end;
};

template <class T>
void sum_rows(const ScatterAdd& p, const Part part, std::vector<Real<T>>& wide) {
  const RowPicks picks = p.picks;
  const FloatKernels<T>& kernels = float_kernels<T>();
  const int64_t rows = part.end - part.begin, size = part.tables * rows * p.row_size;
  T* out = static_cast<T*>(p.table) + (part.first_table * picks.n + part.begin) * p.row_size;
  Real<T>* sums;
  if constexpr (std::is_same_v<T, Real<T>>) {
    sums = out;
    std::fill_n(sums, size, 0);
  } else {
    wide.assign(size, 0);
    sums = wide.data();
  }

  const T* updates = static_cast<const T*>(p.updates) + part.first_table * picks.m * p.row_size;
  const int64_t first_index = part.first_table / picks.outer * picks.m;
  visit_constant<1, 2, 3, 4>(p.row_size, [&](auto width) {
    visit_constant<1>(part.tables, [&](auto tables) {
      for (int64_t pick = 0; pick < picks.m; ++pick) {
        const int64_t row = picks.row(first_index + pick);
        if (row < part.begin || row >= part.end) continue;
        for (int64_t table = 0; table < tables; ++table) {
          const T* update = updates + (table * picks.m + pick) * width;
          Real<T>* row_sums = sums + (table * rows + row - part.begin) * width;
          if (width < 8) {
            for (int64_t i = 0; i < width; ++i) row_sums[i] += widen(update[i]);
          } else {
            kernels.accumulate(update, width, row_sums);
          }
        }
      }
    });
  });
  if constexpr (!std::is_same_v<T, Real<T>>) kernels.narrow_row(sums, size, out);
}

}  // namespace

void run(const ScatterAdd& p, const Threads& threads) {
  const RowPicks& picks = p.picks;
  const int64_t tables = picks.items * picks.outer;
  if (tables * picks.n * p.row_size == 0) return;
  const double scan_cost = 1.0 * picks.m;
  const double sum_cost = 0.3 * (picks.n + picks.m) * p.row_size;
  // Every range scans all the picks. Within that budget, ranges are small enough to stay in cache.
  const int64_t wanted = std::max(ceil_div(threads.worth(tables * sum_cost), tables),
                                  ceil_div(picks.n * p.row_size, 1 << 16));
  const int64_t ranges = std::clamp<int64_t>(sum_cost / (4 * scan_cost + 1), 1, wanted);
  const int64_t range_rows = ceil_div(picks.n, ranges), used = ceil_div(picks.n, range_rows);
  // Small tables share the reading of their picks, as many as stay in the L1 cache.
  const int64_t together = used > 1 ? 1 : ceil_div(4096, (picks.n + picks.m) * p.row_size);
  visit_float(p.type, [&]<class T>(T) {
    threads.for_ranges(
        tables * used, scan_cost / together + sum_cost / used, [&](int64_t begin, int64_t end) {
          std::vector<Real<T>> wide;
          for (int64_t task = begin, count; task < end; task += count) {
            const int64_t table = task / used, first = task % used * range_rows;
            count = std::min({together, end - task, picks.outer - table % picks.outer});
            sum_rows<T>(p, {table, count, first, std::min(picks.n, first + range_rows)}, wide);
          }
        });
  });
}

}  // namespace jaxops::cpu
