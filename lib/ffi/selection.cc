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

// The first `item_rank` core axes count items, as the batch axes do.
BeamStep parse_candidates(const Call& call, int64_t item_rank) {
  const Array logits = call.operand(0), ids = call.result(0);
  const int64_t items = logits.items() * logits.extent(0, item_rank);
  const int64_t beams = logits.dim32(item_rank), vocab = logits.dim32(item_rank + 1);
  const int64_t k = ids.dim32(item_rank);
  const DataType real = logits.real_type();
  require(k <= beams * vocab, "k exceeds the number of candidates");
  return {.logits = logits.data(logits.type(), {items, beams, vocab}),
          .scores = call.operand(1).data(real, {items, beams}),
          .finished = nullptr,
          .ids = ids.int32s({items, k}),
          .new_scores = call.result(1).data(real, {items, k}),
          .parents = call.result(2).int32s({items, k}),
          .items = items,
          .beams = beams,
          .vocab = vocab,
          .k = k,
          .type = logits.float_type(),
          .end_id = 0,
          .normalize = true};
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
  BeamStep step = parse_candidates(call, 0);
  step.normalize = call.integer("normalize") != 0;
  if (call.has_operand(2)) {
    step.finished = call.operand(2).bools({step.items, step.beams});
    step.end_id = int32(call.integer("end_id"));
  }
  return step;
}

ConstrainedStep parse_constrained_step(const Call& call) {
  const BeamStep step = parse_candidates(call, 1);
  require(step.type != FloatType::kFloat64, "the logits are float64");
  const Array history = call.operand(2), banned = call.operand(4);
  const int64_t calls = call.operand(0).items(), rows = call.operand(0).extent(0, 2);
  const int32_t width = history.dim32(2), banned_count = banned.dim32(0);
  const int32_t always_banned = int32(call.integer("always_banned"));
  require(always_banned <= banned_count, "always_banned exceeds the banned tokens");
  PrefixTree tree{};
  if (call.has_operand(5)) {
    const int32_t size = call.operand(7).dim32(0);
    tree = {call.operand(6).int32s({calls, size + int64_t{1}}),
            call.operand(7).int32s({calls, size}), call.operand(5).int32s({calls, rows}), size};
  }
  return {.step = step,
          .history = history.int32s({calls, rows, width}),
          .length = call.operand(3).int32s({calls}),
          .banned = banned.int32s({calls, banned_count}),
          .tree = tree,
          .rows = rows,
          .width = width,
          .banned_count = banned_count,
          .always_banned = always_banned,
          .min_length = int32(call.integer("min_length")),
          .ngram = int32(call.integer("ngram")),
          .penalty = static_cast<float>(call.real("penalty"))};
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
