#include "ffi/ops.h"

namespace jaxops::ffi {

namespace {

Attention parse_cache(const Call& call, bool appends) {
  const Array given = call.operand(0), prompt_keys = call.operand(1), bias = call.operand(9);
  const DataType type = given.type();
  const int64_t calls = given.items();
  const int32_t items = given.dim32(0), beams = given.dim32(1), heads = given.dim32(2);
  const int32_t group = bias.dim32(2), size = given.dim32(4);
  const int32_t layers = prompt_keys.dim32(0), prompt = prompt_keys.dim32(3);
  const int32_t capacity = call.operand(4).dim32(3);
  const int32_t positions = int32(int64_t{prompt} + capacity);

  const Array::Shape prompt_shape{calls, layers, items, heads, prompt, size};
  const Array::Shape cache_shape{calls, layers, items, heads, capacity, beams, size};
  return {.given = given.data(
              type, {calls, items, beams, heads, int32(group + int64_t{2} * appends), size}),
          .prompt_keys = prompt_keys.data(type, prompt_shape),
          .prompt_values = call.operand(2).data(type, prompt_shape),
          .prompt_mask = call.operand(3).bools({calls, items, prompt}),
          .old_keys = call.operand(4).data(type, cache_shape),
          .old_values = call.operand(5).data(type, cache_shape),
          .keys = (appends ? call.result(1) : call.operand(4)).data(type, cache_shape),
          .values = (appends ? call.result(2) : call.operand(5)).data(type, cache_shape),
          .ancestry = call.operand(6).int32s({calls, items, beams, capacity}),
          .length = call.operand(7).int32s({calls}),
          .layer = call.operand(8).int32s({calls}),
          .bias = bias.dim(3) == 0
                      ? nullptr
                      : bias.data(given.real_type(), {calls, items, heads, group, positions}),
          .out = call.result(0).data(type, {calls, items, beams, heads, group, size}),
          .calls = calls,
          .layers = layers,
          .items = items,
          .beams = beams,
          .heads = heads,
          .group = group,
          .size = size,
          .prompt = prompt,
          .capacity = capacity,
          .scale = call.real("scale"),
          .type = given.float_type(),
          .appends = appends};
}

}  // namespace

Attention parse_attention(const Call& call) { return parse_cache(call, false); }

Attention parse_append_attention(const Call& call) { return parse_cache(call, true); }

Reorder parse_reorder(const Call& call) {
  const Array rows = call.operand(0);
  const int64_t axis = call.integer("axis");
  const int32_t beams = int32(call.integer("beams"));
  require(axis >= 0 && beams > 0, "axis is negative, or there are no beams");
  const int64_t calls = rows.items(), outer = rows.extent(0, axis), items = rows.dim(axis) / beams;
  const int64_t row = rows.extent(axis + 1, rows.core_rank());
  const Array::Shape shape{calls, outer, items, beams, row};
  return {.old_rows = static_cast<const char*>(rows.data(rows.type(), shape)),
          .rows = static_cast<char*>(call.result(0).data(rows.type(), shape)),
          .parents = call.operand(1).int32s({calls, items, beams}),
          .calls = calls,
          .outer = outer,
          .items = items,
          .row_bytes = row * rows.element_bytes(),
          .beams = beams};
}

}  // namespace jaxops::ffi
