// Sorts distinct keys, highest first.
#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "core/portable.h"

namespace jaxops::cpu {

// For a few keys. Counting those above each needs no branches.
template <class Key, class Size>
JAXOPS_INLINE void sort_by_counting(const Key* given, Size size, Key* sorted) {
  for (int64_t i = 0; i < size; ++i) {
    int64_t above = 0;
    for (int64_t j = 0; j < size; ++j) above += given[j] > given[i];
    sorted[above] = given[i];
  }
}

// Stable, by one byte of the ranks.
template <class Key>
void sort_by_byte(std::span<const Key> given, int shift, Key* sorted) {
  const auto digit = [shift](const Key& key) -> uint8_t { return ~key.rank() >> shift; };
  size_t places[256] = {}, total = 0;
  for (const Key& key : given) ++places[digit(key)];
  for (size_t& place : places) total += std::exchange(place, total);
  for (const Key& key : given) sorted[places[digit(key)]++] = key;
}

// A radix sort on the ranks. Returns null, and changes nothing, if there are too few keys for that.
// Otherwise returns the sorted keys, which are in `keys` or in `spare`.
template <class Key>
Key* try_radix_sort(std::span<Key> keys, std::vector<Key>& spare) {
  decltype(Key{}.rank()) differing = 0;
  for (const Key& key : keys) differing |= key.rank() ^ keys[0].rank();
  size_t passes = 0;
  for (auto rest = differing; rest; rest >>= 8) passes += uint8_t(rest) != 0;
  if (keys.size() < 6 * passes * passes) return nullptr;

  spare.resize(std::max(spare.size(), keys.size()));
  Key *from = keys.data(), *to = spare.data();
  for (int shift = 0; differing; differing >>= 8, shift += 8) {
    if (uint8_t(differing) == 0) continue;
    sort_by_byte<Key>({from, keys.size()}, shift, to);
    std::swap(from, to);
  }
  // Keys of one rank often came in order.
  for (Key *end = from + keys.size(), *at = from;
       (at = std::is_sorted_until(at, end, std::greater<>())) != end;) {
    const auto rank = at->rank();
    Key* first = at;
    while (first > from && first[-1].rank() == rank) --first;
    while (at < end && at->rank() == rank) ++at;
    std::sort(first, at, std::greater<>());
  }
  return from;
}

}  // namespace jaxops::cpu
