// The SIMD kernels. simd_kernels.cc is compiled once for each instruction set, and one of the
// resulting tables is chosen at load time.
#pragma once

#include <string>
#include <vector>

#include "core/beam_step.h"
#include "core/order.h"
#include "core/softmax.h"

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

// Writes each of `n` elements three times, which takes shuffles that the baseline lacks.
template <class Bits>
using Triple = void (*)(const Bits* x, int64_t n, Bits* out);

// Adds a row to running sums.
template <class T>
using Accumulate = void (*)(const T* x, int64_t n, Real<T>* sums);

template <class T>
using SumRow = double (*)(const T* x, int64_t n);

template <class T>
using NarrowRow = void (*)(const Real<T>* x, int64_t n, T* out);

template <class T>
using WidenRow = void (*)(const T* x, int64_t n, Real<T>* out);

// Sets to `blank` the values that `where` leaves out.
template <class Float>
using BlankRow = void (*)(const bool* where, int64_t n, Float blank, Float* values);

// The same for a tile of n rows, with a blank for each column.
template <class Float>
using BlankColumns = void (*)(const bool* where, int64_t n, const Float* blanks, Float* tile);

// What the softmax kernels take at each step. It is whole vectors of every instruction set.
constexpr int kSoftmaxWidth = 32;

// Normalises one row of `n`. `y` is null for the forward pass, and `out` may be `x`. The next
// row is `ahead`.
template <class Float>
using SoftmaxRow = void (*)(SoftmaxMode mode, const Float* x, const Float* y, int64_t n,
                            Float scale, Float* out, int64_t ahead);

// Each column's maximum and sum. The kernel reports them, or for part of a row can be given them.
template <class Float>
struct ColumnTotals {
  Float max[kSoftmaxWidth], sum[kSoftmaxWidth];
  bool given;
};

// The same, in place, for each column of [n, kSoftmaxWidth].
template <class Float>
using SoftmaxColumns = void (*)(SoftmaxMode mode, Float* x, const Float* y, int64_t n,
                                const Float* scales, ColumnTotals<Float>& totals);

// Between kSoftmaxWidth rows of `n` that follow one another, and the tile that has them as its
// columns. Both arrays need room for rows of `n + kTransposeSlack`.
constexpr int kTransposeSlack = 16;

template <class Float>
using Transpose = void (*)(const Float* from, int64_t n, Float* to);

// The whole step for up to kSoftmaxWidth items, each with at most this many candidates.
constexpr int kMaxSmallStep = 160;

using StepSmallItems = void (*)(const BeamStep& p, int64_t first_item, int items);

// gelu(x + bias), or its slope times `tangent`. Either of those may be null.
template <class T>
using GeluRow = void (*)(const T* x, const T* bias, const T* tangent, int64_t n, bool approximate,
                         T* out);

// Heads are padded to whole vectors of every instruction set, and a chunk is whole vectors too.
constexpr int kAttentionWidth = 16, kAttentionChunk = 48, kAttentionQueries = 16;

// `keys` can be read past `count`, up to a multiple of kAttentionWidth.
template <class Float>
struct AttentionChunk {
  const Float* keys[kAttentionChunk];
  const Float* values[kAttentionChunk];
  int64_t count;
};

// At most kAttentionQueries, each with its total weight and its weighted sum of values.
template <class Float>
struct AttentionQueries {
  const Float* rows;
  ExpSum<Float>* totals;
  Float* sums;
  int64_t count;
};

// Adds a chunk to the totals and sums. `scores` holds each query's bias for each key, and then -inf
// up to a multiple of kAttentionWidth.
template <class Float>
using AttendChunk = void (*)(const AttentionQueries<Float>& queries,
                             const AttentionChunk<Float>& chunk, int64_t size, Float scale,
                             Float (*scores)[kAttentionChunk]);

template <class Bits>
struct WidthKernels {
  GroupMaxima<Bits> group_maxima;
  Triple<Bits> triple;
};

template <class T>
struct FloatKernels {
  SummarizeLogits<T> summarize_logits;
  StepSmallItems step_small_items;
  Accumulate<T> accumulate;
  SumRow<T> sum_row;
  NarrowRow<T> narrow_row;
  WidenRow<T> widen_row;
  SoftmaxRow<Real<T>> softmax_row;
  SoftmaxColumns<Real<T>> softmax_columns;
  Transpose<Real<T>> rows_to_columns, columns_to_rows;
  BlankRow<Real<T>> blank_row;
  BlankColumns<Real<T>> blank_columns;
  GeluRow<T> gelu_row;
  AttendChunk<Real<T>> attend_chunk;
};

constexpr int64_t kWideRowBytes = 1024;

struct SimdKernels : WidthKernels<uint8_t>,
                     WidthKernels<uint16_t>,
                     WidthKernels<uint32_t>,
                     WidthKernels<uint64_t>,
                     FloatKernels<Float16>,
                     FloatKernels<BFloat16>,
                     FloatKernels<float>,
                     FloatKernels<double> {
  // Takes at least kWideRowBytes.
  void (*copy_wide_row)(char* to, const char* from, int64_t bytes);
};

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
