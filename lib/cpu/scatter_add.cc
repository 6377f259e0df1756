// Each thread owns a range of table rows and adds their updates in order, so the sums do not
// depend on the number of threads.
#include <algorithm>
#include <vector>

#include "cpu/rows.h"
#include "cpu/run.h"

namespace jaxops::cpu {
namespace {

template <class T>
void sum_rows(const ScatterAdd& p, int64_t table, int64_t begin, int64_t end,
              std::vector<Real<T>>& wide) {
  const RowPicks picks = p.picks;
  const FloatKernels<T>& kernels = float_kernels<T>();
  const int64_t width = p.row_size, size = (end - begin) * width;
  T* out = static_cast<T*>(p.table) + (table * picks.n + begin) * width;
  Real<T>* sums;
  if constexpr (std::is_same_v<T, Real<T>>) {
    sums = out;
    std::fill_n(sums, size, 0);
  } else {
    wide.assign(size, 0);
    sums = wide.data();
  }

  const T* update = static_cast<const T*>(p.updates) + table * picks.m * width;
  const int64_t first_index = table / picks.outer * picks.m;
  visit_constant<1, 2, 3, 4>(width, [&](auto width) {
    for (int64_t pick = 0; pick < picks.m; ++pick, update += width) {
      const int64_t row = picks.row(first_index + pick);
      if (row < begin || row >= end) continue;
      Real<T>* row_sums = sums + (row - begin) * width;
      if (width < 8) {
        for (int64_t i = 0; i < width; ++i) row_sums[i] += widen(update[i]);
      } else {
        kernels.accumulate(update, width, row_sums);
      }
    }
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
  visit_float(p.type, [&]<class T>(T) {
    threads.for_ranges(tables * used, scan_cost + sum_cost / used, [&](int64_t begin, int64_t end) {
      std::vector<Real<T>> wide;
      for (int64_t task = begin; task < end; ++task) {
        const int64_t first = task % used * range_rows;
        sum_rows<T>(p, task / used, first, std::min(picks.n, first + range_rows), wide);
      }
    });
  });
}

}  // namespace jaxops::cpu
