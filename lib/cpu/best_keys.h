// Keeps the highest k of a stream of distinct keys.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "cpu/sort_keys.h"

namespace jaxops::cpu {

template <class Key>
class BestKeys {
 public:
  // Starts again. At least k of the keys to come must reach `cutoff`.
  void reset(int64_t k, Key cutoff) {
    k_ = k;
    size_ = 0;
    capacity_ = 2 * k + 16;
    cutoff_ = cutoff;
    keys_.resize(std::max<size_t>(keys_.size(), capacity_));
  }

  // Starts again with rows * count keys. Their ranks alone, which are cheap to find and compare,
  // rule out most of them.
  template <class KeyAt>
  void reset_with(int64_t k, int64_t rows, int64_t count, KeyAt key_at) {
    reset(k, Key{});
    if (rows * count <= 2 * (2 * k + 1)) {
      for (int64_t row = 0; row < rows; ++row)
        offer(0, count, [&](int64_t i) { return key_at(row, i); });
      return;
    }
    ranks_.resize(rows * count);
    for (int64_t row = 0; row < rows; ++row) {
      Rank* __restrict ranks = &ranks_[row * count];
      for (int64_t i = 0; i < count; ++i) ranks[i] = key_at(row, i).rank();
    }
    cutoff_ = Key::lowest_with(reached_by_k());
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t begin = 0; begin < count; begin += kPiece) {
        const Rank *ranks = &ranks_[row * count + begin], cutoff = cutoff_.rank();
        uint8_t kept[kPiece];
        int64_t size = 0;
        for (int64_t i = 0; i < std::min(kPiece, count - begin); ++i) {
          kept[size] = i;
          size += ranks[i] >= cutoff;
        }
        offer(0, size, [&](int64_t i) { return key_at(row, begin + kept[i]); });
      }
    }
  }

  // Free of branches on the keys, which would be mispredicted.
  template <class KeyAt>
  void offer(int64_t begin, int64_t end, KeyAt key_at) {
    while (begin < end) {
      const int64_t stop = std::min(end, begin + capacity_ - size_);
      const Key cutoff = cutoff_;
      Key* next = keys_.data() + size_;
      for (; begin < stop; ++begin) {
        const Key key = key_at(begin);
        *next = key;
        next += !(cutoff > key);
      }
      size_ = next - keys_.data();
      if (size_ >= capacity_ - k_ / 4 - 4) trim();
    }
  }

  const Key& cutoff() const { return cutoff_; }

  // The highest k, best first.
  const Key* sorted() {
    if (size_ <= kFew) {
      sort_few();
      return keys_.data();
    }
    if (const Key* all = try_radix_sort(std::span(keys_).first(size_), spare_)) return all;
    if (size_ > k_) trim();
    std::sort(keys_.begin(), keys_.begin() + k_, std::greater<>());
    return keys_.data();
  }

 private:
  using Rank = decltype(Key{}.rank());
  static constexpr int64_t kFew = sizeof(Key) > 8 ? 12 : 24, kPiece = 256;

  // The k-th highest of a few bucket maxima. Neighbours go to different buckets, so it is as tight
  // for sorted input.
  Rank reached_by_k() {
    const int64_t buckets = 2 * k_ + 1, size = ranks_.size();
    maxima_.assign(ranks_.begin(), ranks_.begin() + buckets);
    Rank* __restrict maxima = maxima_.data();
    for (int64_t first = buckets; first < size; first += buckets) {
      const Rank* ranks = &ranks_[first];
      for (int64_t i = 0; i < std::min(buckets, size - first); ++i)
        maxima[i] = larger(maxima[i], ranks[i]);
    }
    if (buckets > 64) {
      std::nth_element(maxima, maxima + k_ - 1, maxima + buckets, std::greater<>());
      return maxima[k_ - 1];
    }
    Rank best = 0;
    for (int64_t i = 0; i < buckets; ++i) {
      int32_t reaching = 0;
      for (int64_t j = 0; j < buckets; ++j) reaching += maxima[j] >= maxima[i];
      best = larger(best, maxima[i] & -Rank{reaching >= k_});
    }
    return best;
  }

  void sort_few() {
    Key given[kFew];
    std::copy_n(keys_.begin(), size_, given);
    sort_by_counting(given, size_, keys_.data());
  }

  void trim() {
    if (size_ <= kFew) {
      sort_few();
    } else {
      std::nth_element(keys_.begin(), keys_.begin() + k_ - 1, keys_.begin() + size_,
                       std::greater<>());
    }
    cutoff_ = keys_[k_ - 1];
    size_ = k_;
  }

  std::vector<Key> keys_, spare_;
  std::vector<Rank> ranks_, maxima_;
  int64_t k_, size_, capacity_;
  Key cutoff_;
};

}  // namespace jaxops::cpu
