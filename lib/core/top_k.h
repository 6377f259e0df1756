// The top_k problem, and its ranking for the selection core.
#pragma once

#include "core/order.h"

namespace jaxops {

struct TopK {
  const void* x;     // [rows, n]
  void* values;      // [rows, k]
  int32_t* indices;  // [rows, k]
  int64_t rows, n, k;
  int element_bytes;
  NumberKind kind;
  bool largest;
  int varying_bytes = element_bytes;  // the higher ones are the same in all elements
};

// A ranking tells the selection core what an item's rows hold, how their elements compare and
// where the winners go. Elements become values, of which the highest in a group stands for the
// group, and a value and its place become a key. Here an item is one row.
template <class Bits>
struct ValueRanking {
  using Element = Bits;
  using Value = RankOf<Bits>;
  using Key = RankedPosition<Value>;
  struct RowState {};
  static constexpr bool kScoresRows = false;

  TopK problem;
  TotalOrder<Bits> order;

  explicit ValueRanking(const TopK& problem)
      : problem(problem), order(TotalOrder<Bits>::of(problem.kind, problem.largest)) {}

  JAXOPS_INLINE const Bits* elements() const { return static_cast<const Bits*>(problem.x); }
  JAXOPS_INLINE Value value(Bits bits) const { return order.rank(bits); }
  JAXOPS_INLINE Value value_at(int64_t, uint32_t, Bits bits) const { return value(bits); }
  JAXOPS_INLINE Bits lowest() const { return order.value(0); }
  JAXOPS_INLINE static uint32_t row_of(const Key&) { return 0; }
  JAXOPS_INLINE static constexpr bool hides_values() { return false; }
  JAXOPS_INLINE static Value visible(const RowState&, Value value, uint32_t, int) { return value; }

  JAXOPS_INLINE static Key key(const RowState&, uint32_t, Value value, uint32_t position) {
    return Key::of(value, position);
  }

  JAXOPS_INLINE void write(int64_t slot, const Key& key) const {
    static_cast<Bits*>(problem.values)[slot] = order.value(key.rank());
    problem.indices[slot] = key.position();
  }
};

}  // namespace jaxops
