#include "ffi/ops.h"

namespace jaxops::ffi {
namespace {

// The operands are x, then y for a derivative, then those of temperature, length and where that
// the attributes announce.
Softmax parse_softmax_family(const Call& call, SoftmaxMode mode) {
  const Array x = call.operand(0), out = call.result(0);
  const int64_t outer = x.items(), n = x.dim(0), inner = x.extent(1, x.core_rank());
  const bool linear = mode >= SoftmaxMode::kTangent;
  require(out.type() == x.type() || out.element_bytes() + x.element_bytes() == 6,
          "the result's dtype does not suit the input's");
  require(n <= kMaxSoftmaxRow, "the axis is too long");
  size_t next = 1 + linear;
  const auto optional = [&](const char* flag, DataType type) {
    return call.integer(flag) ? call.operand(next++).broadcast_to(x, type) : Broadcast{};
  };
  return {.x = x.data(x.type(), {outer, n, inner}),
          .y = linear ? call.operand(1).data(x.type(), {outer, n, inner}) : nullptr,
          .out = out.data(out.type(), {outer, n, inner}),
          .outer = outer,
          .n = n,
          .inner = AnyDivisor(inner),
          .type = x.float_type(),
          .out_type = out.float_type(),
          .mode = mode,
          .negate = call.integer("negate") != 0,
          .temperature = optional("has_temperature", x.real_type()),
          .length = optional("has_length", DataType::S32),
          .where = optional("has_where", DataType::PRED)};
}

// The operands are the tangent if there is one, x, and the bias if there is one.
Gelu parse_gelu_family(const Call& call, bool has_tangent) {
  const Array x = call.operand(has_tangent);
  const int64_t rows = x.items(), n = x.dim(0);
  Broadcast bias;
  if (call.has_operand(1 + has_tangent)) {
    bias = call.operand(1 + has_tangent).broadcast_to(x, x.type());
    require(bias.step == 1 || n == 1, "the bias does not span the last axis");
  }
  return {.x = x.data(x.type(), {rows, n}),
          .tangent = has_tangent ? call.operand(0).data(x.type(), {rows, n}) : nullptr,
          .bias = bias,
          .out = call.result(0).data(x.type(), {rows, n}),
          .rows = rows,
          .n = n,
          .type = x.float_type(),
          .approximate = call.integer("approximate") != 0};
}

}  // namespace

Softmax parse_softmax(const Call& call) {
  return parse_softmax_family(
      call, call.integer("log") ? SoftmaxMode::kLogSoftmax : SoftmaxMode::kSoftmax);
}

Softmax parse_softmax_tangent(const Call& call) {
  if (!call.integer("log")) return parse_softmax_family(call, SoftmaxMode::kTangent);
  return parse_softmax_family(
      call, call.integer("transposed") ? SoftmaxMode::kLogCotangent : SoftmaxMode::kLogTangent);
}

Gelu parse_gelu(const Call& call) { return parse_gelu_family(call, false); }
Gelu parse_gelu_tangent(const Call& call) { return parse_gelu_family(call, true); }

}  // namespace jaxops::ffi
