#include "ffi/ops.h"

namespace jaxops::ffi {

Attention parse_attention(const Call& call) {
  const Array queries = call.operand(0), prompt_keys = call.operand(1), bias = call.operand(9);
  const DataType type = queries.type();
  const int64_t calls = queries.items();
  const int32_t items = queries.dim32(0), beams = queries.dim32(1), heads = queries.dim32(2);
  const int32_t group = queries.dim32(3), size = queries.dim32(4);
  const int32_t layers = prompt_keys.dim32(0), prompt = prompt_keys.dim32(3);
  const int32_t capacity = call.operand(4).dim32(3);
  const int32_t positions = int32(int64_t{prompt} + capacity);
  const bool appends = call.has_operand(10);

  const Array::Shape query_shape{calls, items, beams, heads, group, size};
  const Array::Shape fresh_shape{calls, items, beams, heads, size};
  const Array::Shape prompt_shape{calls, layers, items, heads, prompt, size};
  const Array::Shape cache_shape{calls, layers, items, heads, capacity, beams, size};
  return {.queries = queries.data(type, query_shape),
          .fresh_keys = appends ? call.operand(10).data(type, fresh_shape) : nullptr,
          .fresh_values = appends ? call.operand(11).data(type, fresh_shape) : nullptr,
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
                      : bias.data(queries.real_type(), {calls, items, heads, group, positions}),
          .out = call.result(0).data(type, query_shape),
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
          .type = queries.float_type()};
}

Reorder parse_reorder(const Call& call) {
  const Array rows = call.operand(0);
  const int64_t axis = call.integer("axis");
  require(axis >= 0, "axis is negative");
  const int64_t calls = rows.items(), outer = rows.extent(0, axis), items = rows.dim(axis);
  const int64_t row = rows.extent(axis + 2, rows.core_rank());
  const int32_t beams = rows.dim32(axis + 1);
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
