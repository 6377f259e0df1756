// The SIMD kernels. simd_kernels.cc is compiled once for each instruction set, and one of the
// resulting tables is chosen at load time.
#pragma once

#include <string>
#include <vector>

#include "core/beam_step.h"
#include "core/order.h"

namespace jaxops::cpu {

// A group is at least one vector of the widest instruction set, and for logits two.
constexpr int kMinGroupBytes = 64;
// Logits are summed in tiles of this many, which stay in the L1 cache between two passes.
constexpr int kTileSize = 2048;

// Writes the highest rank in each group of 2^group_log2 elements.
template <class Bits>
using GroupMaxima = void (*)(const Bits* x, int64_t n, int group_log2, TotalOrder<Bits> order,
                             RankOf<Bits>* maxima);

// The same for at most a tile of logits, whose sum of exponentials it returns if asked to.
template <class T>
using SummarizeLogits = ExpSum<Real<T>> (*)(const T* x, int64_t n, int group_log2, bool sums,
                                            Real<T>* maxima);

// Adds a row to running sums.
template <class T>
using Accumulate = void (*)(const T* x, int64_t n, Real<T>* sums);

template <class T>
using NarrowRow = void (*)(const Real<T>* x, int64_t n, T* out);

template <class Bits>
struct WidthKernels {
  GroupMaxima<Bits> group_maxima;
};

template <class T>
struct FloatKernels {
  SummarizeLogits<T> summarize_logits;
  Accumulate<T> accumulate;
  NarrowRow<T> narrow_row;
};

struct SimdKernels : WidthKernels<uint8_t>,
                     WidthKernels<uint16_t>,
                     WidthKernels<uint32_t>,
                     WidthKernels<uint64_t>,
                     FloatKernels<Float16>,
                     FloatKernels<BFloat16>,
                     FloatKernels<float>,
                     FloatKernels<double> {};

const SimdKernels& simd_kernels();

template <class Bits>
const WidthKernels<Bits>& width_kernels() {
  return simd_kernels();
}

template <class T>
const FloatKernels<T>& float_kernels() {
  return simd_kernels();
}

// Those that this build has and this CPU runs, fastest last.
std::vector<std::string> instruction_sets();
std::string instruction_set();
// Throws std::invalid_argument unless `name` is one of instruction_sets().
void use_instruction_set(const std::string& name);

}  // namespace jaxops::cpu
