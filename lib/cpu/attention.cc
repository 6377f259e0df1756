// A task is some beams of one key head. They go through the positions a chunk at a time, so the
// rows that they share come from memory once.
#include <algorithm>
#include <array>
#include <vector>

#include "cpu/run.h"
#include "cpu/simd.h"

namespace jaxops::cpu {
namespace {

template <class T>
class HeadAttention {
  using Float = Real<T>;

 public:
  explicit HeadAttention(const Attention& problem)
      : p_(problem),
        kernels_(float_kernels<T>()),
        padded_size_(round_up(p_.size, kAttentionWidth)),
        reads_in_place_(std::is_same_v<T, Float> && padded_size_ == p_.size),
        widened_(reads_in_place_ ? 0 : 2 * kAttentionChunk * padded_size_) {}

  void run(int64_t item, int32_t head, int32_t first_beam, int32_t end_beam) {
    item_ = item, head_ = head, first_beam_ = first_beam;
    const AttentionHead at = p_.locate(item / p_.items, item, head);
    const int64_t rows = int64_t{end_beam - first_beam} * p_.group;
    queries_.resize(rows * padded_size_);
    sums_.assign(rows * padded_size_, 0);
    totals_.assign(rows, {-kInfinity<Float>, at.valid ? 0 : Float{NAN}});
    for_each_run(end_beam, [&](int32_t beam, int32_t member, int64_t first, int64_t size) {
      kernels_.widen_row(typed(p_.given) + p_.given_row(item, beam, head, member), size,
                         &queries_[first]);
    });
    if (at.valid) {
      attend_to_prompt(at, end_beam);
      attend_to_generated(at, end_beam);
    }
    for (int64_t row = 0; row < rows; ++row) {
      Float* sums = &sums_[row * padded_size_];
      const Float total = totals_[row].sum, factor = total == 0 ? 0 : 1 / total;
      for (int64_t i = 0; i < padded_size_; ++i) sums[i] *= factor;
    }
    for_each_run(end_beam, [&](int32_t beam, int32_t member, int64_t first, int64_t size) {
      kernels_.narrow_row(&sums_[first], size,
                          static_cast<T*>(p_.out) + p_.out_row(item, beam, head, member));
    });
  }

 private:
  static const T* typed(const void* data) { return static_cast<const T*>(data); }

  // Calls `visit(beam, member, first element here, elements)` on queries that lie together both
  // here and in the operand.
  template <class Visit>
  void for_each_run(int32_t end_beam, Visit visit) const {
    const int32_t members = padded_size_ == p_.size ? p_.group : 1;
    int64_t first = 0;
    for (int32_t beam = first_beam_; beam < end_beam; ++beam) {
      for (int32_t member = 0; member < p_.group; member += members) {
        visit(beam, member, first, int64_t{members} * p_.size);
        first += members * padded_size_;
      }
    }
  }

  void attend_to_prompt(const AttentionHead& at, int32_t end_beam) {
    const bool* mask = p_.prompt_mask + item_ * p_.prompt;
    for (int32_t position = 0; position < p_.prompt;) {
      for (chunk_.count = 0; position < p_.prompt && chunk_.count < kAttentionChunk; ++position) {
        const int64_t row = at.prompt + int64_t{position} * p_.size;
        if (mask[position])
          add(typed(p_.prompt_keys) + row, typed(p_.prompt_values) + row, position);
      }
      attend(first_beam_, end_beam);
    }
  }

  void attend_to_generated(const AttentionHead& at, int32_t end_beam) {
    for (int64_t first = 0; first < at.length; first += kAttentionChunk) {
      const int32_t end = std::min<int64_t>(first + kAttentionChunk, at.length);
      for (int32_t beam = first_beam_; beam < end_beam; ++beam) {
        chunk_.count = 0;
        for (int32_t t = first; t < end; ++t) {
          const bool fresh = p_.appends && t == at.length - 1;
          const int32_t slot = smaller<uint32_t>(p_.slots(item_, beam)[t], p_.beams - 1);
          const int64_t row = p_.cache_row(at, t, fresh ? beam : slot);
          T *key = static_cast<T*>(p_.keys) + row, *value = static_cast<T*>(p_.values) + row;
          if (fresh) {
            const T* given = typed(p_.given) + p_.given_row(item_, beam, head_, p_.group);
            std::copy_n(given, p_.size, key);
            std::copy_n(given + p_.size, p_.size, value);
          }
          add(key, value, p_.prompt + t);
        }
        attend(beam, beam + 1);
      }
    }
  }

  void add(const T* key, const T* value, int32_t position) {
    const int64_t k = chunk_.count++;
    positions_[k] = position;
    if (reads_in_place_) {
      chunk_.keys[k] = reinterpret_cast<const Float*>(key);
      chunk_.values[k] = reinterpret_cast<const Float*>(value);
      return;
    }
    Float* row = &widened_[2 * k * padded_size_];
    chunk_.keys[k] = row, chunk_.values[k] = row + padded_size_;
    // The last beam may have left the same ancestor here.
    if (widened_from_[k] == key) return;
    widened_from_[k] = key;
    kernels_.widen_row(key, p_.size, row);
    kernels_.widen_row(value, p_.size, row + padded_size_);
  }

  void attend(int32_t begin, int32_t end) {
    if (chunk_.count == 0) return;
    const int64_t padded_count = round_up(chunk_.count, kAttentionWidth);
    std::fill(chunk_.keys + chunk_.count, chunk_.keys + padded_count, chunk_.keys[0]);
    const int64_t end_row = int64_t{end - first_beam_} * p_.group;
    for (int64_t row = int64_t{begin - first_beam_} * p_.group; row < end_row;
         row += kAttentionQueries) {
      const int64_t count = std::min<int64_t>(kAttentionQueries, end_row - row);
      alignas(64) Float scores[kAttentionQueries][kAttentionChunk];
      for (int64_t q = 0; q < count; ++q) start_scores(row + q, scores[q]);
      kernels_.attend_chunk(
          {&queries_[row * padded_size_], &totals_[row], &sums_[row * padded_size_], count}, chunk_,
          padded_size_, p_.scale, scores);
    }
  }

  void start_scores(int64_t row, Float* scores) const {
    // A window on this is a zero for each key and then -inf.
    static constexpr auto kEdge = [] {
      std::array<Float, 2 * kAttentionChunk> edge{};
      std::fill(edge.begin() + kAttentionChunk, edge.end(), -kInfinity<Float>);
      return edge;
    }();
    memcpy(scores, &kEdge[kAttentionChunk - chunk_.count], sizeof(Float) * kAttentionChunk);
    if (!p_.bias) return;
    const Float* bias =
        static_cast<const Float*>(p_.bias) + p_.bias_row(item_, head_, row % p_.group);
    for (int64_t k = 0; k < chunk_.count; ++k) scores[k] = bias[positions_[k]];
  }

  const Attention& p_;
  const FloatKernels<T>& kernels_;
  const int64_t padded_size_;
  const bool reads_in_place_;
  std::vector<Float> widened_, queries_, sums_;
  std::vector<ExpSum<Float>> totals_;
  AttentionChunk<Float> chunk_;
  int32_t positions_[kAttentionChunk];
  const T* widened_from_[kAttentionChunk] = {};
  int64_t item_;
  int32_t head_, first_beam_;
};

}  // namespace

void run(const Attention& p, const Threads& threads) {
  if (p.keys != p.old_keys) memcpy(p.keys, p.old_keys, p.cache_bytes());
  if (p.values != p.old_values) memcpy(p.values, p.old_values, p.cache_bytes());
  const int64_t heads = p.calls * p.items * p.heads;
  if (heads * p.beams * p.group * p.size == 0) return;
  const double positions = p.prompt + std::clamp(p.length[0], 0, p.capacity);
  const double head_cost = p.beams * p.group * (50 + positions * (2 + 0.12 * p.size));
  const int64_t beams_each = ceil_div(p.beams, ceil_div(threads.worth(heads * head_cost), heads));
  const int64_t parts = ceil_div(p.beams, beams_each);
  visit_float(p.type, [&]<class T>(T) {
    threads.for_ranges(heads * parts, head_cost / parts, [&](int64_t begin, int64_t end) {
      HeadAttention<T> attention(p);
      for (int64_t task = begin; task < end; ++task) {
        const int64_t head = task / parts, first_beam = task % parts * beams_each;
        attention.run(head / p.heads, head % p.heads, first_beam,
                      std::min<int64_t>(first_beam + beams_each, p.beams));
      }
    });
  });
}

}  // namespace jaxops::cpu
