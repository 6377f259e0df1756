#include <vector>

#include "cpu/run.h"

namespace jaxops::cpu {
namespace {

struct OneThread {
  int32_t member() const { return 0; }
  int32_t size() const { return 1; }
  void sync() const {}
  int32_t enumerate(bool flag, int32_t& count) const { return (count += flag) - flag; }
};

}  // namespace

void run(const BeamAdvance& p, const Threads& threads) {
  threads.for_ranges(p.items, 10.0 * p.candidates, [&](int64_t begin, int64_t end) {
    std::vector<PoolEntry> scratch(advance_scratch_entries(p.beams));
    for (int64_t item = begin; item < end; ++item)
      advance_item(p, item, scratch.data(), OneThread{});
  });
}

}  // namespace jaxops::cpu
