// One decoding step's attention over a KV cache whose beams never move.
#pragma once

#include "core/element.h"

namespace jaxops {

// Where one key head of one item has its rows, in elements. Keys and values are laid out alike.
struct AttentionHead {
  int64_t prompt, cache, fresh;
  // Generated positions to attend to. When the call appends, the last is the fresh one.
  int32_t length;
  // False for a layer or a length that the cache does not have. The result is then NaN.
  bool valid;
};

// A beam writes each position to its own slot, and finds its earlier ones through the ancestry.
struct Attention {
  const void* queries;                      // [calls, items, beams, heads, group, size]
  const void *fresh_keys, *fresh_values;    // [calls, items, beams, heads, size], or null
  const void *prompt_keys, *prompt_values;  // [calls, layers, items, heads, prompt, size]
  const bool* prompt_mask;                  // [calls, items, prompt]
  const void *old_keys, *old_values;        // the cache as given, usually the same memory as below
  void *keys, *values;                      // [calls, layers, items, heads, capacity, beams, size]
  const int32_t* ancestry;                  // [calls, items, beams, capacity]
  const int32_t *length, *layer;            // [calls]
  const void* bias;  // [calls, items, heads, group, prompt + capacity] in Real, or null
  void* out;         // as the queries
  int64_t calls;
  int32_t layers, items, beams, heads, group, size, prompt, capacity;
  double scale;
  FloatType type;

  int64_t cache_bytes() const {
    return calls * layers * items * heads * capacity * beams * size * byte_width(type);
  }

  // `item` counts through all calls, here and below.
  JAXOPS_INLINE AttentionHead locate(int64_t call, int64_t item, int32_t head) const {
    const int32_t filled = length[call], at = layer[call];
    const bool valid =
        at >= 0 && at < layers && filled >= (fresh_keys ? 1 : 0) && filled <= capacity;
    const int64_t index = ((call * (layers - 1) + (valid ? at : 0)) * items + item) * heads + head;
    return {index * prompt * size, index * capacity * beams * size,
            (item * beams * heads + head) * size, valid ? filled : 0, valid};
  }

  JAXOPS_INLINE int32_t slot(int64_t item, int32_t beam, int32_t position) const {
    const uint32_t given = ancestry[(item * beams + beam) * capacity + position];
    return smaller<uint32_t>(given, beams - 1);
  }

  JAXOPS_INLINE int64_t cache_row(const AttentionHead& at, int32_t position, int32_t slot) const {
    return at.cache + (int64_t{position} * beams + slot) * size;
  }

  JAXOPS_INLINE int64_t fresh_row(const AttentionHead& at, int32_t beam) const {
    return at.fresh + int64_t{beam} * heads * size;
  }

  JAXOPS_INLINE int64_t query_row(int64_t item, int32_t beam, int32_t head, int32_t member) const {
    return (((item * beams + beam) * heads + head) * group + member) * size;
  }

  JAXOPS_INLINE int64_t bias_row(int64_t item, int32_t head, int32_t member) const {
    return ((item * heads + head) * group + member) * (int64_t{prompt} + capacity);
  }
};

}  // namespace jaxops
