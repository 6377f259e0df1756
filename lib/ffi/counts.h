// Checks and totals the counts that Python is given as concrete arrays. NumPy would take several
// passes, and on a few counts longer than the op.
#pragma once

#include <pybind11/numpy.h>

#include <optional>
#include <string>
#include <tuple>

namespace jaxops::ffi {

using Counts = std::optional<pybind11::array_t<int32_t, pybind11::array::c_style>>;

inline void require_count(const char* name, int32_t count) {
  if (count >= 0) return;
  throw pybind11::value_error(name + (" must not be negative, got " + std::to_string(count)));
}

// Returns the total of the repeats, that of the rows they make, and the last offset. What depends
// on a missing array is 0. The lengths add up to less than 2^31, so no total overflows.
inline std::tuple<int64_t, int64_t, int32_t> total_counts(const Counts& repeats,
                                                          const Counts& offsets) {
  const int32_t* times = repeats ? repeats->data() : nullptr;
  const int32_t* starts = offsets ? offsets->data() : nullptr;
  const int64_t count = offsets ? offsets->size() - 1 : repeats ? repeats->size() : 0;
  if (count < 0 || (repeats && repeats->size() != count))
    throw pybind11::value_error("offsets must be one more than repeats");
  if (starts) require_count("offsets", starts[0]);
  int64_t sequences = 0, rows = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (starts && starts[i + 1] < starts[i]) {
      require_count("offsets", starts[i + 1]);
      throw pybind11::value_error("offsets must not decrease, got " + std::to_string(starts[i]) +
                                  " and then " + std::to_string(starts[i + 1]));
    }
    if (!times) continue;
    require_count("repeats", times[i]);
    sequences += times[i];
    if (starts) rows += int64_t{times[i]} * (starts[i + 1] - starts[i]);
  }
  return {sequences, rows, starts ? starts[count] : 0};
}

}  // namespace jaxops::ffi
