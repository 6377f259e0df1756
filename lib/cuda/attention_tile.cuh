// A warp's running attention of 16 queries, on tensor cores.
//
// Keys and values go from global memory straight to their fragments, 16 bytes at a time. That
// permutes a head's elements, which a dot product ignores and the final store undoes.
#pragma once

#include "cuda/attention_plan.h"
#include "cuda/vector.cuh"

namespace jaxops::cuda {

// A key and value that some of the tile's beams attend to.
struct alignas(16) Entry {
  const char* key;
  int32_t position;  // in the bias
  uint16_t beams;    // a bit for each of the tile's
  uint16_t source;   // the array that it is in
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
  // Past this, a step's keys and values do not fit in registers together.
  static constexpr bool kLoadsValuesEarly = kSize <= 128;

 public:
  static constexpr int kEntries = 8 * kOctets;
  // Padded so that two rows' reads fall in different banks.
  static constexpr int kQueryStride = kVectors + 4;

  // Takes in up to kEntries more. A value lies `to_value[source]` bytes from its key.
  __device__ __forceinline__ void attend(const Entry* entries, int count, const uint4* queries,
                                         const LaneRows& rows, const int64_t* to_value,
                                         int head_vectors, float scale) {
    const auto load = [&](const char* row, int vector) {
      return vector < head_vectors ? __ldg(reinterpret_cast<const uint4*>(row) + vector) : uint4{};
    };
    uint4 keys[kOctets][kVectors / 4];
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
      const char* key = entries[smaller(8 * o + quad(), count - 1)].key;
#pragma unroll
      for (int v = 0; v < kVectors / 4; ++v) keys[o][v] = load(key, 4 * v + in_quad());
    }

    // A lane scores two entries of each octet, and reads their values.
    const char* value_rows[2 * kOctets];
    Vector<uint32_t> values[2 * kOctets][kVectors / 8];
    const auto load_values = [&] {
#pragma unroll
      for (int e = 0; e < 2 * kOctets; ++e) {
#pragma unroll
        for (int v = 0; v < kVectors / 8; ++v)
          values[e][v] = bit_cast<Vector<uint32_t>>(load(value_rows[e], 8 * v + quad()));
      }
    };
    float bias[2][2 * kOctets];
    uint32_t beams[2 * kOctets];
#pragma unroll
    for (int e = 0; e < 2 * kOctets; ++e) {
      const int index = 8 * (e / 2) + 2 * in_quad() + e % 2;
      const Entry entry = entries[smaller(index, count - 1)];
      value_rows[e] = entry.key + to_value[entry.source];
      beams[e] = index < count ? entry.beams : 0;
#pragma unroll
      for (int r = 0; r < 2; ++r)
        bias[r][e] = rows.bias[r] ? __ldg(rows.bias[r] + entry.position) : 0;
    }
    if constexpr (kLoadsValuesEarly) load_values();

    float products[kOctets][4] = {};
#pragma unroll
    for (int v = 0; v < kVectors / 4; ++v) {
      const uint4 upper = queries[quad() * kQueryStride + 4 * v + in_quad()];
      const uint4 lower = queries[(quad() + 8) * kQueryStride + 4 * v + in_quad()];
#pragma unroll
      for (int o = 0; o < kOctets; ++o) {
        const uint4 key = keys[o][v];
        multiply_add<T>(products[o], {upper.x, lower.x, upper.y, lower.y}, key.x, key.y);
        multiply_add<T>(products[o], {upper.z, lower.z, upper.w, lower.w}, key.z, key.w);
      }
    }
    if constexpr (!kLoadsValuesEarly) load_values();

    uint32_t weights[4];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float scores[2 * kOctets];
#pragma unroll
      for (int e = 0; e < 2 * kOctets; ++e) {
        const float score = fmaf(products[e / 2][2 * r + e % 2], scale, bias[r][e]);
        scores[e] = beams[e] & rows.beam_bit[r] ? score : -kInfinity<float>;
      }
      exponentiate(r, scores);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if constexpr (sizeof(T) == 2) {
          weights[2 * half + r] = narrow_pair<T>(scores[2 * half], scores[2 * half + 1]);
        } else {
          weights[2 * half + r] = __float_as_uint(scores[half]);
        }
      }
    }

#pragma unroll
    for (int v = 0; v < kVectors / 8; ++v) {
#pragma unroll
      for (int i = 0; i < kPerVector; ++i) {
        const auto fragment = [&](int half) {
          if constexpr (sizeof(T) == 2) {
            return __byte_perm(values[2 * half][v].element[i / 2],
                               values[2 * half + 1][v].element[i / 2], i % 2 ? 0x7632 : 0x5410);
          } else {
            return values[half][v].element[i];
          }
        };
        multiply_add<T>(sums_[v][i], weights, fragment(0), fragment(1));
      }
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

  float sums_[kVectors / 8][kPerVector][4] = {};
  float max_[2] = {-kInfinity<float>, -kInfinity<float>}, total_[2] = {};
};

}  // namespace jaxops::cuda
