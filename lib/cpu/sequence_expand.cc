#include <memory>

#include "cpu/pages.h"
#include "cpu/rows.h"
#include "cpu/run.h"

namespace jaxops::cpu {
namespace {

// Where an item's sequences start in the result, from `base` on, if each is one row.
template <class Index>
void lay_out_rows(const Sequences s, int64_t item, uint64_t base, Index* starts) {
  const int32_t* repeats = s.repeats + item * s.count;
  const uint64_t total = s.total_rows;
  uint64_t start = 0;
  starts[0] = base;
  for (int32_t i = 0; i < s.count; ++i)
    starts[i + 1] = base + std::min(start += s.expanded_size(repeats[i], 1), total);
}

// Where every item's sequences start in x and in the result, with rows counted through all items.
// Each item ends with an entry for its padding, and one more entry ends the whole.
class Layout {
 public:
  Layout(const Sequences& sequences, const Threads& threads)
      : per_item_(sequences.entries()),
        size_(sequences.items * per_item_),
        starts_(std::make_unique_for_overwrite<int64_t[]>(size_ + 1)),
        sources_(sequences.offsets ? std::make_unique_for_overwrite<int64_t[]>(size_ + 1)
                                   : nullptr) {
    prefer_huge_pages(starts_.get(), size_ * sizeof(int64_t));
    if (sources_) prefer_huge_pages(sources_.get(), size_ * sizeof(int64_t));
    threads.for_ranges(sequences.items, per_item_, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) lay_out(sequences, item);
    });
    starts_[size_] = sequences.items * sequences.total_rows;
    if (sources_) sources_[size_] = sequences.items * sequences.rows;
  }

  const int64_t* starts() const { return starts_.get(); }
  // Null if each row is a sequence.
  const int64_t* sources() const { return sources_.get(); }
  int64_t per_item() const { return per_item_; }

  // The last entry of `table` that is at most `row`, or -1.
  int64_t find(const int64_t* table, int64_t row) const {
    return std::upper_bound(table, table + size_, row) - table - 1;
  }

 private:
  void lay_out(const Sequences s, int64_t item) {
    int64_t *starts = &starts_[item * per_item_],
            *sources = sources_ ? &sources_[item * per_item_] : nullptr;
    const uint64_t base = item * s.total_rows, total = s.total_rows;
    if (!sources) return lay_out_rows(s, item, base, starts);
    const int32_t* repeats = s.repeats + item * s.count;
    uint64_t start = 0;
    starts[0] = base;
    const int32_t* offsets = s.offsets + item * per_item_;
    int32_t offset = s.clamped(offsets[0]);
    sources[0] = item * s.rows + offset;
    bool ended = false;
    for (int32_t i = 0; i < s.count; ++i) {
      ended |= s.clamped(offsets[i + 1]) < offset;
      const int32_t length = ended ? 0 : s.clamped(offsets[i + 1]) - offset;
      start = std::min(start + s.expanded_size(repeats[i], length), total);
      starts[i + 1] = base + start;
      sources[i + 1] = item * s.rows + (offset += length);
    }
  }

  int64_t per_item_, size_;
  std::unique_ptr<int64_t[]> starts_, sources_;
};

// Writes bytes [at, end) of the result.
template <class Size>
void expand_range(const SequenceExpand& p, const Layout& layout, int64_t at, int64_t end,
                  Size row_bytes) {
  const char* x = static_cast<const char*>(p.x);
  char* out = static_cast<char*>(p.out);
  const int64_t *starts = layout.starts(), *sources = layout.sources(),
                per_item = layout.per_item();
  int64_t entry = layout.find(starts, at / row_bytes);
  for (int64_t item = entry / per_item, padding = (item + 1) * per_item - 1; at < end; ++entry) {
    const int64_t start = starts[entry] * row_bytes,
                  stop = std::min(starts[entry + 1] * row_bytes, end);
    if (entry == padding) {
      memset(out + at, 0, stop - at);
      ++item, padding += per_item;
    } else if (stop - at <= 8 * row_bytes && !sources && at == start && !std::is_integral_v<Size> &&
               row_bytes <= 8 && at + 8 * row_bytes <= end) {
      // A fixed count avoids a mispredicted branch. Later sequences overwrite the excess.
      repeat_row(out + at, x + (entry - item) * row_bytes, row_bytes, 8);
    } else if (stop > at) {
      const int64_t period =
          sources ? (sources[entry + 1] - sources[entry]) * row_bytes : row_bytes;
      const char* rows = x + (sources ? sources[entry] : entry - item) * row_bytes;
      repeat_pattern(out + at, stop - at, rows, period, at == start ? 0 : (at - start) % period);
    }
    at = stop;
  }
}

// Adds the terms of elements [first, first + size) of x to `sums`.
template <class T>
void add_repeats(const SumRepeats& p, const Layout& layout, int64_t first, int64_t size,
                 Real<T>* sums) {
  const FloatKernels<T>& kernels = float_kernels<T>();
  const int64_t *starts = layout.starts(), *sources = layout.sources(),
                per_item = layout.per_item();
  const int64_t width = p.row_size, end = first + size, row = first / width;
  int64_t entry =
      sources ? std::max<int64_t>(layout.find(sources, row), 0) : row + row / p.sequences.rows;
  for (int64_t item = entry / per_item, padding = (item + 1) * per_item - 1;
       item < p.sequences.items; ++entry) {
    if (entry == padding) {
      ++item, padding += per_item;
      continue;
    }
    const int64_t source = (sources ? sources[entry] : entry - item) * width;
    if (source >= end) return;
    const int64_t length = sources ? sources[entry + 1] - sources[entry] : 1,
                  period = length * width;
    const int64_t rows = starts[entry + 1] - starts[entry];
    const int64_t times = length > 1 ? rows / length : rows;
    const int64_t from = std::max(first - source, int64_t{0}), to = std::min(end - source, period);
    const T* copies = static_cast<const T*>(p.expanded) + starts[entry] * width + from;
    Real<T>* target = sums + (source + from - first);
    add_rows(kernels, copies, to - from, period, times, target);
    // The end of the result may cut the last copy short.
    const int64_t cut = std::min(to, (rows - times * length) * width);
    if (cut > from) add_rows(kernels, copies + times * period, cut - from, period, 1, target);
  }
}

}  // namespace

void run(const SequenceExpand& p, const Threads& threads) {
  const Sequences& s = p.sequences;
  const int64_t bytes = s.items * s.total_rows * p.row_bytes;
  if (bytes == 0) return;
  const Layout layout(s, threads);
  constexpr int64_t kPiece = 4096;
  const int64_t pieces = ceil_div(bytes, kPiece);
  threads.for_ranges(
      pieces, 0.08 * kPiece + 2.0 * s.items * s.count / pieces, [&](int64_t begin, int64_t end) {
        visit_row_bytes(p.row_bytes, [&](auto row_bytes) {
          expand_range(p, layout, begin * kPiece, std::min(end * kPiece, bytes), row_bytes);
        });
      });
}

void run(const SumRepeats& p, const Threads& threads) {
  const Sequences& s = p.sequences;
  const int64_t size = s.items * s.rows * p.row_size;
  if (size == 0) return;
  const Layout layout(s, threads);
  constexpr int64_t kGrain = 16;
  const double cost = kGrain * (0.3 + 0.3 * s.total_rows / s.rows + 5.0 / p.row_size);
  visit_float(p.type, [&]<class T>(T) {
    threads.for_ranges(ceil_div(size, kGrain), cost, [&](int64_t begin, int64_t end) {
      write_sums(static_cast<T*>(p.out), begin * kGrain, std::min(end * kGrain, size),
                 [&](int64_t first, int64_t count, Real<T>* sums) {
                   add_repeats<T>(p, layout, first, count, sums);
                 });
    });
  });
}

void run(const RunningTotal& p, const Threads& threads) {
  const Sequences s = p.sequences;
  threads.for_ranges(s.items, s.entries(), [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item)
      lay_out_rows(s, item, 0, p.out + item * s.entries());
  });
}

}  // namespace jaxops::cpu
