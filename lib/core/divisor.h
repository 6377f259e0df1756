// Division by a number that is fixed before a kernel starts.
#pragma once

#include "core/portable.h"

namespace jaxops {

template <class Index>
struct Quotient {
  Index quotient, remainder;
};

template <class Index>
struct Divisor {
  Index value;

  Divisor() = default;
  explicit Divisor(int64_t value) : value(value) {}

  JAXOPS_INLINE Quotient<Index> divide(Index n) const {
    const Index quotient = n / value;
    return {quotient, n - quotient * value};
  }
};

// Divides numbers below 2^31 with one multiplication.
template <>
struct Divisor<uint32_t> {
  uint32_t value, shift, multiplier;

  Divisor() = default;
  explicit Divisor(int64_t divisor)
      : value(smaller<int64_t>(larger<int64_t>(divisor, 1), int64_t{1} << 31)),
        shift(ceil_log2(value)),
        multiplier((((uint64_t{1} << shift) - value) << 32) / value + 1) {}

  JAXOPS_INLINE Quotient<uint32_t> divide(uint32_t n) const {
    const uint32_t quotient = (static_cast<uint32_t>(uint64_t{n} * multiplier >> 32) + n) >> shift;
    return {quotient, n - quotient * value};
  }
};

// Takes the short way whenever the number allows. For divisions too rare to template on.
struct AnyDivisor {
  int64_t value;
  Divisor<uint32_t> narrow;

  AnyDivisor() : AnyDivisor(1) {}
  explicit AnyDivisor(int64_t value) : value(value), narrow(value) {}

  JAXOPS_INLINE Quotient<int64_t> divide(int64_t n) const {
    if (n > INT32_MAX) [[unlikely]] {
      const int64_t quotient = rare_quotient(n, value);
      return {quotient, n - quotient * value};
    }
    const Quotient<uint32_t> result = narrow.divide(n);
    return {result.quotient, result.remainder};
  }

  // For a number that is known to be below 2^31.
  JAXOPS_INLINE Quotient<uint32_t> divide(uint32_t n) const { return narrow.divide(n); }

 private:
  JAXOPS_RARE static int64_t rare_quotient(int64_t a, int64_t b) { return a / b; }
};

}  // namespace jaxops
