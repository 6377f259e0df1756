// Checked access to the buffers and attributes of one custom call.
//
// Python has already validated what users pass. These checks keep a hand-made or damaged program
// in bounds. They throw std::invalid_argument, which the handler turns into an XLA error.
#pragma once

#include <initializer_list>
#include <string_view>

#include "core/broadcast.h"
#include "core/element.h"
#include "xla/ffi/api/ffi.h"

namespace jaxops::ffi {

using xla::ffi::DataType;

void require(bool condition, const char* message);
int32_t int32(int64_t size);

// A buffer whose leading axes are the call's batch axes.
class Array {
 public:
  Array(xla::ffi::AnyBuffer buffer, int64_t batch_rank);

  DataType type() const { return buffer_.element_type(); }
  int element_bytes() const { return xla::ffi::ByteWidth(type()); }
  FloatType float_type() const;
  // The type that arithmetic on its floats is done in.
  DataType real_type() const { return type() == DataType::F64 ? DataType::F64 : DataType::F32; }

  int64_t items() const { return extent(-batch_rank_, 0); }
  int64_t core_rank() const { return buffer_.dimensions().size() - batch_rank_; }
  int64_t dim(int64_t core_axis) const { return extent(core_axis, core_axis + 1); }
  int32_t dim32(int64_t core_axis) const { return int32(dim(core_axis)); }
  // The product of the core axes in [begin, end).
  int64_t extent(int64_t begin, int64_t end) const;

  // Each checks the type, and that the size is the product of `shape`.
  using Shape = std::initializer_list<int64_t>;
  void* data(DataType expected, Shape shape) const;
  Integers integers(Shape shape) const;
  int32_t* int32s(Shape shape) const { return static_cast<int32_t*>(data(DataType::S32, shape)); }
  float* floats(Shape shape) const { return static_cast<float*>(data(DataType::F32, shape)); }
  bool* bools(Shape shape) const { return static_cast<bool*>(data(DataType::PRED, shape)); }

  // This array as broadcast to the shape of `full`, whose rows run along its first core axis.
  Broadcast broadcast_to(const Array& full, DataType expected) const;

 private:
  xla::ffi::AnyBuffer buffer_;
  int64_t batch_rank_;
};

class Call {
 public:
  Call(xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
       xla::ffi::Dictionary attributes);

  bool has_operand(size_t index) const { return index < operands_.size(); }
  Array operand(size_t index) const;
  Array result(size_t index) const;
  int64_t integer(std::string_view name) const;
  double real(std::string_view name) const;
  // The result after the op's own `result_count`, if there is one.
  Workspace workspace(size_t result_count) const;

 private:
  xla::ffi::RemainingArgs operands_;
  xla::ffi::RemainingRets results_;
  xla::ffi::Dictionary attributes_;
  int64_t batch_rank_;
};

}  // namespace jaxops::ffi
