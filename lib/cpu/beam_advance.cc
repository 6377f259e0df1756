#include <vector>

#include "cpu/run.h"
#include "cpu/team.h"

namespace jaxops::cpu {

void run(const BeamAdvance& p, const Threads& threads) {
  threads.for_ranges(p.items, 10.0 * p.candidates, [&](int64_t begin, int64_t end) {
    std::vector<PoolEntry> scratch(advance_scratch_entries(p.beams));
    for (int64_t item = begin; item < end; ++item)
      advance_item(p, item, scratch.data(), OneThread{});
  });
}

}  // namespace jaxops::cpu
