// One decoding step's attention over a KV cache whose beams never move.
#pragma once

#include "core/element.h"

namespace jaxops {

// Where one key head of one item has its rows, in elements. Keys and values are laid out alike.
struct AttentionHead {
  int64_t prompt, cache;
  // Generated positions to attend to. When the call appends, the last is the fresh one.
  int32_t length;
  // False for a layer or a length that the cache does not have. The result is then NaN.
  bool valid;
};

// A beam writes each position to its own slot, and finds its earlier ones through the ancestry.
struct Attention {
  // For each key head: its queries, then the key and value to append if there are any.
  const void* given;                        // [calls, items, beams, heads, given_rows(), size]
  const void *prompt_keys, *prompt_values;  // [calls, layers, items, heads, prompt, size]
  const bool* prompt_mask;                  // [calls, items, prompt]
  const void *old_keys, *old_values;        // the cache as given, usually the same memory as below
  void *keys, *values;                      // [calls, layers, items, heads, capacity, beams, size]
  const int32_t* ancestry;                  // [calls, items, beams, capacity]
  const int32_t *length, *layer;            // [calls]
  const void* bias;  // [calls, items, heads, group, prompt + capacity] in Real, or null
  void* out;         // [calls, items, beams, heads, group, size]
  int64_t calls;
  int32_t layers, items, beams, heads, group, size, prompt, capacity;
  double scale;
  FloatType type;
  bool appends;

  int64_t cache_bytes() const {
    return calls * layers * items * heads * capacity * beams * size * byte_width(type);
  }

  // `item` counts through all calls, here and below.
  JAXOPS_INLINE AttentionHead locate(int64_t call, int64_t item, int32_t head) const {
    const int32_t filled = length[call], at = layer[call];
    const bool valid = at >= 0 && at < layers && filled >= (appends ? 1 : 0) && filled <= capacity;
    const int64_t index = ((call * (layers - 1) + (valid ? at : 0)) * items + item) * heads + head;
    return {index * prompt * size, index * capacity * beams * size, valid ? filled : 0, valid};
  }

  // Where a beam finds each position. Readers clamp them.
  JAXOPS_INLINE const int32_t* slots(int64_t item, int32_t beam) const {
    return ancestry + (item * beams + beam) * capacity;
  }

  JAXOPS_INLINE int64_t cache_row(const AttentionHead& at, int32_t position, int32_t slot) const {
    return at.cache + (int64_t{position} * beams + slot) * size;
  }

  JAXOPS_INLINE int32_t given_rows() const { return group + 2 * appends; }

  JAXOPS_INLINE int64_t given_row(int64_t item, int32_t beam, int32_t head, int32_t row) const {
    return (((item * beams + beam) * heads + head) * given_rows() + row) * size;
  }

  JAXOPS_INLINE int64_t out_row(int64_t item, int32_t beam, int32_t head, int32_t member) const {
    return (((item * beams + beam) * heads + head) * group + member) * size;
  }

  JAXOPS_INLINE int64_t bias_row(int64_t item, int32_t head, int32_t member) const {
    return ((item * heads + head) * group + member) * (int64_t{prompt} + capacity);
  }
};

}  // namespace jaxops
