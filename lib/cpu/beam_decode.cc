#include <algorithm>
#include <vector>

#include "cpu/rows.h"
#include "cpu/run.h"

namespace jaxops::cpu {
namespace {

// Paths that move together. Neighbouring items are adjacent in memory, so each step's cache lines
// are then visited once.
constexpr int64_t kPaths = 256;

struct Path {
  int32_t beam, first_end;
};

template <class Count>
void decode_items(BeamDecode p, Count beams, int64_t outer, int64_t begin, int64_t end,
                  Path* paths) {
  // A constant unrolls the loop over an item's paths.
  p.beams = beams;
  const auto for_each_path = [&](auto visit) {
    Path* state = paths;
    for (int64_t item = begin; item < end; ++item) {
      const BeamTree tree(p, outer, item);
      for (int32_t path = 0; path < p.beams; ++path) visit(tree, path, *state++);
    }
  };
  for_each_path([](const BeamTree& tree, int32_t path, Path& state) {
    state = {path, static_cast<int32_t>(tree.length)};
  });
  for (int32_t step = p.time - 1; step >= 0; --step) {
    for_each_path([&](const BeamTree& tree, int32_t path, Path& state) {
      if (step < tree.length && tree.write_step(step, path, state.beam)) state.first_end = step;
    });
  }
  if (!p.has_end) return;
  for_each_path([&](const BeamTree& tree, int32_t path, const Path& state) {
    for (int64_t step = state.first_end; step < p.time; ++step)
      p.out.set(tree.at(step, path), p.end_id);
  });
}

}  // namespace

void run(const BeamDecode& p, const Threads& threads) {
  if (p.bytes() == 0) return;
  if (p.is_copy()) {
    return threads.for_ranges(p.bytes(), 0.05, [&](int64_t begin, int64_t end) {
      memcpy(static_cast<char*>(p.out.data) + begin, static_cast<char*>(p.ids.data) + begin,
             end - begin);
    });
  }
  const int64_t together = std::min(ceil_div(kPaths, p.beams), p.batch);
  // Runs of items are few and long, because neighbouring runs share a cache line at every step.
  const int64_t items = p.outer * p.batch;
  const double cost = 1.0 * items * p.time * p.beams;
  const int64_t runs = std::min(threads.worth(cost), ceil_div(items, together));
  threads.for_ranges(runs, cost / runs, [&](int64_t first_run, int64_t end_run) {
    int64_t begin = first_run * items / runs;
    const int64_t end = end_run * items / runs;
    std::vector<Path> paths(together * p.beams);
    while (begin < end) {
      const int64_t first = begin % p.batch,
                    count = std::min({together, end - begin, p.batch - first});
      visit_constant<1, 2, 4>(p.beams, [&](auto beams) {
        decode_items(p, beams, begin / p.batch, first, first + count, paths.data());
      });
      begin += count;
    }
  });
}

}  // namespace jaxops::cpu
