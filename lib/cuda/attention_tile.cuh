// A warp's running attention of 16 queries, on tensor cores.
//
// Fragments are read 16 bytes at a time. That permutes a head's elements, which a dot product
// ignores and the final store undoes.
#pragma once

#include "cuda/attention_plan.h"
#include "cuda/vector.cuh"

namespace jaxops::cuda {

// A key and value that some of the tile's beams attend to.
struct alignas(16) Entry {
  uint32_t row;      // of its source
  uint32_t source;   // a Source
  uint32_t beams;    // a bit for each of the tile's
  int32_t position;  // in the bias
};

enum Source : uint32_t { kPrompt, kCache, kFresh };

struct EntryList {
  const Entry* entries;
  int count;
  const uint4* const* sources;  // the first row of each source's keys, then of its values
  int row_vectors;
};

// What a lane knows of its two query rows.
struct LaneRows {
  uint32_t beam_bit[2];  // 0 past the tile's last row
  const float* bias[2];
};

// float32 takes three TF32 products, of each number's leading and remaining bits.
template <class T>
__device__ __forceinline__ void multiply_add(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0,
                                             uint32_t b1) {
  if constexpr (sizeof(T) == 2) {
    tensor_multiply_add<T>(sum, a, b0, b1);
  } else {
    const auto high = [](uint32_t x) { return x & 0xffffe000u; };
    const auto low = [&](uint32_t x) {
      return __float_as_uint(__uint_as_float(x) - __uint_as_float(high(x))) + 0x1000u;
    };
    const uint32_t a_high[] = {high(a[0]), high(a[1]), high(a[2]), high(a[3])};
    const uint32_t a_low[] = {low(a[0]), low(a[1]), low(a[2]), low(a[3])};
    tensor_multiply_add<T>(sum, a_low, high(b0), high(b1));
    tensor_multiply_add<T>(sum, a_high, low(b0), low(b1));
    tensor_multiply_add<T>(sum, a_high, high(b0), high(b1));
  }
}

// For heads of up to kSize elements.
template <class T, int kSize>
class WarpAttention {
  static constexpr int kPerVector = Vector<T>::kSize;
  static constexpr int kVectors = kSize / kPerVector;  // in a head
  static constexpr int kOctets = 4 / sizeof(T);        // of entries in a step

 public:
  static constexpr int kEntries = 8 * kOctets;
  // Padded so that two rows' reads fall in different banks.
  static constexpr int kQueryStride = kVectors + 4;
  static constexpr int kStagedVectors = 2 * kEntries * kVectors;

  __device__ WarpAttention(const uint4* queries, uint4* staged, const LaneRows& rows, float scale)
      : queries_(queries), staged_(staged), rows_(rows), scale_(scale) {}

  // Takes in kEntries from `first` on, and from every `stride` after it. The next keys are on their
  // way while values are added up, and the next values while keys are scored.
  __device__ __forceinline__ void attend(const EntryList& list, int first, int stride) {
    stage(list, first, kKeys);
    stage(list, first, kValues);
#pragma unroll 1
    for (; first < list.count; first += stride) {
      float products[kOctets][4] = {};
      await_staged();
      multiply_keys(products);
      stage(list, first + stride, kKeys);
      uint32_t weights[4];
      weigh(list, first, products, weights);
      await_staged();
      add_values(weights);
      stage(list, first + stride, kValues);
    }
  }

  // Writes a partial result for each of the first `rows`.
  __device__ __forceinline__ void store(float* partials, int rows) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float total = sum_lanes(total_[r], 4);
      if (quad() + 8 * r >= rows) continue;
      float* row = partials + (quad() + 8 * r) * (kSize + kPartialExtra);
#pragma unroll
      for (int v = 0; v < kVectors / 8; ++v) {
#pragma unroll
        for (int column = 0; column < 2; ++column) {
          Vector<float, kPerVector> sums;
#pragma unroll
          for (int i = 0; i < kPerVector; ++i) sums.element[i] = sums_[v][i][2 * r + column];
          store_aligned(row + (8 * v + 2 * in_quad() + column) * kPerVector, sums);
        }
      }
      if (in_quad() == 0) row[kSize] = max_[r], row[kSize + 1] = total;
    }
  }

 private:
  __device__ static int quad() { return lane_id() / 4; }
  __device__ static int in_quad() { return lane_id() % 4; }

  enum Part { kKeys, kValues };

  // Spread over the banks for the fragments of both keys and values.
  __device__ uint4* staged(Part part, int row, int vector) const {
    return staged_ + (part * kEntries + row) * kVectors + (vector ^ (row & 6) ^ (row & 1) << 2);
  }

  // Rows past the list's end, and columns past the head's, become zero.
  __device__ __forceinline__ void stage(const EntryList& list, int first, Part part) const {
    __syncwarp();
    if (first < list.count) {
#pragma unroll
      for (int i = 0; i < kEntries / 4; ++i) {
        const int row = 4 * i + lane_id() / 8;
        const Entry& entry = list.entries[smaller(first + row, list.count - 1)];
        const uint4* from = list.sources[3 * part + entry.source] +
                            uint64_t{entry.row} * uint32_t(list.row_vectors);
#pragma unroll
        for (int v = 0; v < kVectors / 8; ++v) {
          const int vector = 8 * v + lane_id() % 8;
          const bool exists = first + row < list.count && vector < list.row_vectors;
          start_copy(staged(part, row, vector), from + (exists ? vector : 0), exists);
        }
      }
    }
    end_copy_group();
  }

  __device__ static void await_staged() {
    finish_all_but_last_copy_group();
    __syncwarp();
  }

  __device__ __forceinline__ void multiply_keys(float (&products)[kOctets][4]) const {
#pragma unroll
    for (int v = 0; v < kVectors / 4; ++v) {
      const uint4 upper = queries_[quad() * kQueryStride + 4 * v + in_quad()];
      const uint4 lower = queries_[(quad() + 8) * kQueryStride + 4 * v + in_quad()];
#pragma unroll
      for (int o = 0; o < kOctets; ++o) {
        const uint4 key = *staged(kKeys, 8 * o + quad(), 4 * v + in_quad());
        multiply_add<T>(products[o], {upper.x, lower.x, upper.y, lower.y}, key.x, key.y);
        multiply_add<T>(products[o], {upper.z, lower.z, upper.w, lower.w}, key.z, key.w);
      }
    }
  }

  // A lane scores two entries of each octet, and reads their values.
  __device__ static int own_entry(int e) { return 8 * (e / 2) + 2 * in_quad() + e % 2; }

  __device__ __forceinline__ void weigh(const EntryList& list, int first,
                                        const float (&products)[kOctets][4],
                                        uint32_t (&weights)[4]) {
    float scores[2][2 * kOctets];
#pragma unroll
    for (int e = 0; e < 2 * kOctets; ++e) {
      const Entry& entry = list.entries[smaller(first + own_entry(e), list.count - 1)];
      const uint32_t beams = first + own_entry(e) < list.count ? entry.beams : 0;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float bias = rows_.bias[r] ? __ldg(rows_.bias[r] + entry.position) : 0;
        const float score = fmaf(products[e / 2][2 * r + e % 2], scale_, bias);
        scores[r][e] = beams & rows_.beam_bit[r] ? score : -kInfinity<float>;
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      exponentiate(r, scores[r]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if constexpr (sizeof(T) == 2) {
          weights[2 * half + r] = narrow_pair<T>(scores[r][2 * half], scores[r][2 * half + 1]);
        } else {
          weights[2 * half + r] = __float_as_uint(scores[r][half]);
        }
      }
    }
  }

  __device__ __forceinline__ void add_values(const uint32_t (&weights)[4]) {
#pragma unroll
    for (int v = 0; v < kVectors / 8; ++v) {
      Vector<uint32_t> values[2 * kOctets];
#pragma unroll
      for (int e = 0; e < 2 * kOctets; ++e)
        values[e] = bit_cast<Vector<uint32_t>>(*staged(kValues, own_entry(e), 8 * v + quad()));
#pragma unroll
      for (int i = 0; i < kPerVector; ++i) {
        const auto fragment = [&](int half) {
          if constexpr (sizeof(T) == 2) {
            return __byte_perm(values[2 * half].element[i / 2], values[2 * half + 1].element[i / 2],
                               i % 2 ? 0x7632 : 0x5410);
          } else {
            return values[half].element[i];
          }
        };
        multiply_add<T>(sums_[v][i], weights, fragment(0), fragment(1));
      }
    }
  }

  // Turns a row's scores into weights, and rescales what it has summed so far.
  __device__ __forceinline__ void exponentiate(int r, float (&scores)[2 * kOctets]) {
    float max = max_[r];
#pragma unroll
    for (const float score : scores) max = fmaxf(max, score);
    max = reduce_lanes(max, 4, [](float a, float b) { return fmaxf(a, b); });
    const float base = max == -kInfinity<float> ? 0 : max, decay = fast_exp(max_[r] - base);
    max_[r] = max;
    total_[r] *= decay;
#pragma unroll
    for (float& score : scores) total_[r] += score = fast_exp(score - base);
#pragma unroll
    for (int v = 0; v < kVectors / 8; ++v) {
#pragma unroll
      for (int i = 0; i < kPerVector; ++i)
        sums_[v][i][2 * r] *= decay, sums_[v][i][2 * r + 1] *= decay;
    }
  }

  const uint4* queries_;
  uint4* staged_;
  const LaneRows rows_;
  const float scale_;
  float sums_[kVectors / 8][kPerVector][4] = {};
  float max_[2] = {-kInfinity<float>, -kInfinity<float>}, total_[2] = {};
};

}  // namespace jaxops::cuda
