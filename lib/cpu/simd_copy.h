// Copies that gain from the widest vectors.
#pragma once

#include "cpu/simd.h"
#include "cpu/simd_math.h"

namespace jaxops::cpu {
namespace {

template <class Bits>
void triple(const Bits* __restrict x, int64_t n, Bits* __restrict out) {
  for (int64_t i = 0; i < n; ++i) out[3 * i] = out[3 * i + 1] = out[3 * i + 2] = x[i];
}

// For rows of a few kilobytes, memcpy uses a string instruction that is slow on AMD CPUs.
void copy_wide_row(char* to, const char* from, int64_t bytes) {
  using Bytes = Batch<uint8_t>;
  constexpr int64_t kSize = Bytes::size;
  static_assert(kSize <= kWideRowBytes);
  const auto copy = [&](int64_t at) {
    Bytes::load_unaligned(reinterpret_cast<const uint8_t*>(from + at))
        .store_unaligned(reinterpret_cast<uint8_t*>(to + at));
  };
  // The first and last vectors overlap the others, whose stores are aligned.
  copy(0);
#pragma GCC unroll 4
  for (int64_t at = kSize - reinterpret_cast<uintptr_t>(to) % kSize; at < bytes - kSize;
       at += kSize)
    copy(at);
  copy(bytes - kSize);
}

}  // namespace
}  // namespace jaxops::cpu
