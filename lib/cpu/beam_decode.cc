#include <numeric>
#include <vector>

#include "cpu/run.h"

namespace jaxops::cpu {

void run(const BeamDecode& problem, const Threads& threads) {
  const auto decode_items = [&](int64_t begin, int64_t end) {
    const BeamDecode p = problem;
    std::vector<int32_t> beams(p.beams);
    std::vector<int64_t> first_end(p.beams);
    for (int64_t item = begin; item < end; ++item) {
      const BeamTree tree(p, item);
      std::iota(beams.begin(), beams.end(), 0);
      std::fill(first_end.begin(), first_end.end(), tree.length);
      // All paths move together, so each step's cache lines are visited once.
      for (int64_t step = tree.length - 1; step >= 0; --step) {
        for (int32_t path = 0; path < p.beams; ++path) {
          if (tree.write_step(step, path, beams[path])) first_end[path] = step;
        }
      }
      for (int32_t path = 0; path < p.beams; ++path) {
        for (int64_t step = first_end[path]; step < p.time; ++step) {
          p.out.set(tree.at(step, path), p.end_id);
        }
      }
    }
  };
  threads.for_ranges(problem.outer * problem.batch, 1.0 * problem.time * problem.beams,
                     decode_items);
}

}  // namespace jaxops::cpu
