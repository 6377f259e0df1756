#include "ffi/ops.h"

namespace jaxops::ffi {
namespace {

NumberKind number_kind(const Array& array) {
  using enum xla::ffi::DataType;
  const DataType type = array.type();
  if (type == S8 || type == S16 || type == S32 || type == S64) return NumberKind::kSigned;
  if (type == U8 || type == U16 || type == U32 || type == U64) return NumberKind::kUnsigned;
  array.float_type();
  return NumberKind::kFloat;
}

}  // namespace

TopK parse_top_k(const Call& call) {
  const Array x = call.operand(0), values = call.result(0);
  const int64_t rows = x.items(), n = x.dim32(0), k = values.dim(0);
  require(k <= n, "k exceeds the row length");
  return {.x = x.data(x.type(), {rows, n}),
          .values = values.data(x.type(), {rows, k}),
          .indices = call.result(1).int32s({rows, k}),
          .rows = rows,
          .n = n,
          .k = k,
          .element_bytes = x.element_bytes(),
          .kind = number_kind(x),
          .largest = call.integer("largest") != 0};
}

BeamStep parse_beam_step(const Call& call) {
  const Array logits = call.operand(0), ids = call.result(0);
  const int64_t items = logits.items(), beams = logits.dim32(0);
  const int64_t vocab = logits.dim32(1), k = ids.dim32(0);
  const DataType real = logits.real_type();
  require(k <= beams * vocab, "k exceeds the number of candidates");
  const bool has_finished = call.has_operand(2);
  return {.logits = logits.data(logits.type(), {items, beams, vocab}),
          .scores = call.operand(1).data(real, {items, beams}),
          .finished = has_finished ? call.operand(2).bools({items, beams}) : nullptr,
          .ids = ids.int32s({items, k}),
          .new_scores = call.result(1).data(real, {items, k}),
          .parents = call.result(2).int32s({items, k}),
          .items = items,
          .beams = beams,
          .vocab = vocab,
          .k = k,
          .type = logits.float_type(),
          .end_id = has_finished ? int32(call.integer("end_id")) : 0,
          .normalize = call.integer("normalize") != 0};
}

BeamAdvance parse_beam_advance(const Call& call) {
  const Array ids = call.operand(0), eos_ids = call.operand(3), history = call.operand(4);
  const int64_t items = ids.items();
  const int32_t candidates = ids.dim32(0), eos_count = eos_ids.dim32(0);
  const int32_t max_steps = history.dim32(0), beams = history.dim32(1) / 2;
  require(beams > 0 && candidates > 0, "a search needs beams and candidates");
  const auto record = [&](auto array) {
    return SearchRecord{array(0).int32s({items, max_steps, 2, beams}),
                        array(1).int32s({items, max_steps, 2, beams}),
                        array(2).floats({items, beams}), array(3).int32s({items}),
                        array(4).bools({items})};
  };
  return {.ids = ids.int32s({items, candidates}),
          .scores = call.operand(1).floats({items, candidates}),
          .parents = call.operand(2).int32s({items, candidates}),
          .eos_ids = eos_ids.int32s({items, eos_count}),
          .before = record([&](size_t i) { return call.operand(4 + i); }),
          .after = record([&](size_t i) { return call.result(3 + i); }),
          .next_ids = call.result(0).int32s({items, beams}),
          .next_scores = call.result(1).floats({items, beams}),
          .next_parents = call.result(2).int32s({items, beams}),
          .items = items,
          .beams = beams,
          .candidates = candidates,
          .eos_count = eos_count,
          .max_steps = max_steps,
          .length_penalty = call.real("length_penalty"),
          .early_stopping = static_cast<EarlyStopping>(call.integer("early_stopping"))};
}

BeamDecode parse_beam_decode(const Call& call) {
  const Array ids = call.operand(0);
  const int64_t outer = ids.items(), time = ids.dim32(0);
  const int64_t batch = ids.dim(1), beams = ids.dim32(2);
  const Array::Shape shape{outer, time, batch, beams};
  const bool has_end = call.integer("has_end") != 0;
  require(has_end || !call.has_operand(2), "lengths need an end token");
  return {.ids = ids.integers(shape),
          .parents = call.operand(1).int32s(shape),
          .lengths = call.has_operand(2) ? call.operand(2).int32s({outer, batch}) : nullptr,
          .out = call.result(0).integers(shape),
          .outer = outer,
          .time = time,
          .batch = batch,
          .beams = beams,
          .has_end = has_end,
          .end_id = call.integer("end_id")};
}

}  // namespace jaxops::ffi
