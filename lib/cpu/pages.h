// A large result is often fresh memory, whose page faults take longer than any kernel.
#pragma once

#include <sys/mman.h>

#include "core/portable.h"

namespace jaxops::cpu {

// Only advice, so a refusal is no error.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20;
  if (bytes < 4 * kHugePage) return;
  const intptr_t first = reinterpret_cast<intptr_t>(data), begin = round_up(first, kHugePage);
  madvise(reinterpret_cast<void*>(begin), (first + bytes - begin) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
#endif
}

}  // namespace jaxops::cpu
