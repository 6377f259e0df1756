#include "ffi/ops.h"

namespace jaxops::ffi {
namespace {

// A complex number is added as two floats.
struct Addends {
  int parts;
  FloatType type;

  explicit Addends(const Array& array)
      : parts(array.type() == DataType::C64 || array.type() == DataType::C128 ? 2 : 1),
        type(parts == 1                      ? array.float_type()
             : array.type() == DataType::C64 ? FloatType::kFloat32
                                             : FloatType::kFloat64) {}
};

// `table` is [outer..., n, row...], with n at the call's `axis`.
RowPicks parse_picks(const Call& call, const Array& table) {
  const int64_t axis = call.integer("axis");
  require(axis >= 0, "axis is negative");
  const Array indices = call.operand(1);
  const int64_t items = table.items(), m = indices.extent(0, indices.core_rank());
  return {indices.integers({items, m}), items, table.extent(0, axis), table.dim(axis), m};
}

int64_t row_size(const Call& call, const Array& table) {
  return table.extent(call.integer("axis") + 1, table.core_rank());
}

Tiling parse_tiling(const Array& small, const Array& tiled, int parts) {
  require(small.core_rank() == tiled.core_rank() && small.items() == tiled.items(),
          "the tiled buffer's rank or batch differs");
  Tiling tiling;
  tiling.add_inner_factor(small.items(), false);
  for (int64_t axis = 0; axis < small.core_rank(); ++axis) {
    const int64_t size = small.dim(axis), times = size ? tiled.dim(axis) / size : 1;
    require(size * times == tiled.dim(axis), "an axis is not a whole number of tiles");
    tiling.add_inner_factor(times, true);
    tiling.add_inner_factor(size, false);
  }
  tiling.add_inner_factor(parts, false);
  return tiling;
}

// The operands are the rows, the repeats, and the offsets if there are any.
Sequences parse_sequences(const Call& call, const Array& x, const Array& expanded) {
  const Array repeats = call.operand(1);
  const int64_t items = x.items();
  const int32_t count = repeats.dim32(0), rows = x.dim32(0);
  require(call.has_operand(2) || count == rows, "there is not one repeat for each row");
  return {.repeats = repeats.int32s({items, count}),
          .offsets =
              call.has_operand(2) ? call.operand(2).int32s({items, count + int64_t{1}}) : nullptr,
          .items = items,
          .total_rows = expanded.dim(0),
          .count = count,
          .rows = rows};
}

}  // namespace

Gather parse_gather(const Call& call) {
  const Array table = call.operand(0);
  const RowPicks picks = parse_picks(call, table);
  const int64_t row = row_size(call, table);
  const int64_t fill[] = {call.integer("fill_low"), call.integer("fill_high")};
  return {.picks = picks,
          .table = table.data(table.type(), {picks.items, picks.outer, picks.n, row}),
          .out = call.result(0).data(table.type(), {picks.items, picks.outer, picks.m, row}),
          .row_bytes = row * table.element_bytes(),
          .fill = bit_cast<Bytes16>(fill)};
}

ScatterAdd parse_scatter_add(const Call& call) {
  const Array table = call.result(0);
  const RowPicks picks = parse_picks(call, table);
  const int64_t row = row_size(call, table);
  const Addends addends(table);
  return {.picks = picks,
          .updates = call.operand(0).data(table.type(), {picks.items, picks.outer, picks.m, row}),
          .table = table.data(table.type(), {picks.items, picks.outer, picks.n, row}),
          .row_size = row * addends.parts,
          .type = addends.type};
}

Expand parse_expand(const Call& call) {
  const Array x = call.operand(0), out = call.result(0);
  const Tiling tiling = parse_tiling(x, out, 1);
  return {tiling, x.data(x.type(), {tiling.size(false)}), out.data(x.type(), {tiling.size()}),
          x.element_bytes()};
}

SumTiles parse_sum_tiles(const Call& call) {
  const Array tiled = call.operand(0), out = call.result(0);
  const Addends addends(tiled);
  const Tiling tiling = parse_tiling(out, tiled, addends.parts);
  return {.tiling = tiling,
          .tiled = tiled.data(tiled.type(), {tiling.size() / addends.parts}),
          .out = out.data(tiled.type(), {tiling.size(false) / addends.parts}),
          .items = out.items(),
          .type = addends.type};
}

SequenceExpand parse_sequence_expand(const Call& call) {
  const Array x = call.operand(0), out = call.result(0);
  const Sequences s = parse_sequences(call, x, out);
  const int64_t row = x.extent(1, x.core_rank());
  return {s, x.data(x.type(), {s.items, s.rows, row}),
          out.data(x.type(), {s.items, s.total_rows, row}), row * x.element_bytes()};
}

SumRepeats parse_sum_repeats(const Call& call) {
  const Array expanded = call.operand(0), out = call.result(0);
  const Sequences s = parse_sequences(call, out, expanded);
  const int64_t row = out.extent(1, out.core_rank());
  const Addends addends(out);
  return {s, expanded.data(out.type(), {s.items, s.total_rows, row}),
          out.data(out.type(), {s.items, s.rows, row}), row * addends.parts, addends.type};
}

RunningTotal parse_running_total(const Call& call) {
  const Array counts = call.operand(0);
  const int64_t items = counts.items();
  const int32_t count = counts.dim32(0);
  return {{counts.int32s({items, count}), nullptr, items, INT32_MAX, count, count},
          call.result(0).int32s({items, count + int64_t{1}})};
}

}  // namespace jaxops::ffi
