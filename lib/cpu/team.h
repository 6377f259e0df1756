// Runs on one thread the code of lib/core that a block of GPU threads can share.
#pragma once

#include <cstdint>
#include <utility>

namespace jaxops::cpu {

struct OneThread {
  int32_t member() const { return 0; }
  int32_t size() const { return 1; }
  void sync() const {}
  int32_t enumerate(bool flag, int32_t& count) const { return (count += flag) - flag; }
  uint32_t set_bits(uint32_t& word, uint32_t bits) const {
    return std::exchange(word, word | bits);
  }
  void clear_bits(uint32_t& word, uint32_t bits) const { word &= ~bits; }
  void raise(float& max, float value) const { max = value > max || value != value ? value : max; }

  template <class Highest>
  void find_maxima(bool wanted, uint32_t group, float* maxima, Highest highest) const {
    if (wanted) maxima[group] = highest(group, 0, 1);
  }
};

}  // namespace jaxops::cpu
