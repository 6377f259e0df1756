#include "ffi/call.h"

#include <stdexcept>

namespace jaxops::ffi {
namespace {

template <class T>
T unwrap(xla::ffi::ErrorOr<T> result) {
  if (result.has_error()) throw std::invalid_argument(result.error().message());
  return *result;
}

}  // namespace

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

int32_t int32(int64_t size) {
  require(size >= 0 && size <= INT32_MAX, "a size or token does not fit in int32");
  return size;
}

Array::Array(xla::ffi::AnyBuffer buffer, int64_t batch_rank)
    : buffer_(buffer), batch_rank_(batch_rank) {
  require(batch_rank >= 0 && core_rank() >= 0, "a buffer lacks the batch axes");
}

FloatType Array::float_type() const {
  if (type() == DataType::F16) return FloatType::kFloat16;
  if (type() == DataType::BF16) return FloatType::kBFloat16;
  if (type() == DataType::F32) return FloatType::kFloat32;
  require(type() == DataType::F64, "a buffer is not float16, bfloat16, float32 or float64");
  return FloatType::kFloat64;
}

int64_t Array::extent(int64_t begin, int64_t end) const {
  require(begin >= -batch_rank_ && end <= core_rank(), "a buffer has too few axes");
  int64_t size = 1;
  for (int64_t axis = begin; axis < end; ++axis) size *= buffer_.dimensions()[batch_rank_ + axis];
  return size;
}

void* Array::data(DataType expected, Shape shape) const {
  size_t size = 1;
  for (const int64_t dim : shape) size *= dim;
  require(type() == expected, "a buffer has the wrong dtype");
  require(buffer_.element_count() == size, "a buffer has the wrong size");
  return buffer_.untyped_data();
}

Integers Array::integers(Shape shape) const {
  const bool wide = type() == DataType::S64;
  return {data(wide ? DataType::S64 : DataType::S32, shape), wide};
}

Broadcast Array::broadcast_to(const Array& full, DataType expected) const {
  require(type() == expected, "a buffer has the wrong dtype");
  require(core_rank() == full.core_rank(), "a broadcast buffer has the wrong rank");
  Broadcast broadcast{buffer_.untyped_data()};
  int64_t stride = 1;
  for (int64_t axis = core_rank() - 1; axis >= -batch_rank_; stride *= dim(axis--)) {
    require(dim(axis) == 1 || dim(axis) == full.dim(axis), "a buffer does not broadcast");
    const int64_t step = dim(axis) == 1 ? 0 : stride;
    if (axis == 0) {
      broadcast.step = step;
    } else {
      require(broadcast.add_outer_axis(full.dim(axis), step), "a broadcast has too many parts");
    }
  }
  return broadcast;
}

Call::Call(xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
           xla::ffi::Dictionary attributes)
    : operands_(operands),
      results_(results),
      attributes_(attributes),
      batch_rank_(integer("batch_rank")) {}

Array Call::operand(size_t index) const {
  return {unwrap(operands_.get<xla::ffi::AnyBuffer>(index)), batch_rank_};
}

Array Call::result(size_t index) const {
  return {*unwrap(results_.get<xla::ffi::AnyBuffer>(index)), batch_rank_};
}

int64_t Call::integer(std::string_view name) const {
  return unwrap(attributes_.get<int64_t>(name));
}

double Call::real(std::string_view name) const { return unwrap(attributes_.get<double>(name)); }

Workspace Call::workspace(size_t result_count) const {
  if (results_.size() <= result_count) return {};
  const xla::ffi::AnyBuffer buffer = *unwrap(results_.get<xla::ffi::AnyBuffer>(result_count));
  return {static_cast<char*>(buffer.untyped_data()), static_cast<int64_t>(buffer.size_bytes())};
}

}  // namespace jaxops::ffi
