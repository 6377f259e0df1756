// Runs on one thread the code of lib/core that a block of GPU threads can share.
#pragma once

#include <cstdint>

namespace jaxops::cpu {

struct OneThread {
  int32_t member() const { return 0; }
  int32_t size() const { return 1; }
  void sync() const {}
  int32_t enumerate(bool flag, int32_t& count) const { return (count += flag) - flag; }
  void set_bits(uint32_t& word, uint32_t bits) const { word |= bits; }
  void clear_bits(uint32_t& word, uint32_t bits) const { word &= ~bits; }
  void raise(float& max, float value) const { max = value > max || value != value ? value : max; }
};

}  // namespace jaxops::cpu
