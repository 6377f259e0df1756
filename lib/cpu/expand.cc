// The tiled array is built up in levels, innermost first. Each repeats the patterns that the level
// before it made, and the first repeats rows of the small array.
#include <vector>

#include "cpu/repeat_rows.h"
#include "cpu/run.h"

namespace jaxops::cpu {
namespace {

class Expansion {
 public:
  explicit Expansion(const Expand& p) : p_(p) {
    Tiling rest = p.tiling;
    int64_t bytes = rest.take_inner(false) * p.element_bytes, source_bytes = bytes;
    while (!rest.factors.empty()) {
      const int64_t times = rest.take_inner(true), spans = rest.take_inner(false);
      levels_.push_back({bytes, source_bytes, times});
      bytes *= times * spans, source_bytes *= spans;
    }
  }

  void write(int64_t begin, int64_t end) const {
    write_spans(levels_.size(), static_cast<const char*>(p_.x), static_cast<char*>(p_.out), begin,
                end);
  }

 private:
  static constexpr int64_t kCachedBytes = 1 << 18, kStagedBytes = 8192;

  // A pattern of `bytes` comes from `source_bytes` of the small array. With its repeats it is a
  // span.
  struct Level {
    int64_t bytes, source_bytes, times;
  };

  // Writes bytes [begin, end) of what the first `depth` levels make of `x`.
  void write_spans(size_t depth, const char* x, char* out, int64_t begin, int64_t end) const {
    if (depth == 0) return (void)memcpy(out + begin, x + begin, end - begin);
    const auto [bytes, source_bytes, times] = levels_[depth - 1];
    const int64_t span = bytes * times, most = depth == 1 ? end : kStagedBytes / bytes;
    while (begin < end) {
      const char* source = x + begin / span * source_bytes;
      if (const int64_t whole = std::min((end - begin) / span, most); whole && begin % span == 0) {
        write_whole_spans(depth, source, out + begin, whole);
        begin += whole * span;
        continue;
      }
      // A pattern that fits in the cache is put together once, and its repeats are copied from
      // that.
      const int64_t stop = std::min(end, (begin / span + 1) * span);
      const int64_t made = bytes <= kCachedBytes ? std::min(stop, begin + bytes) : stop;
      for (int64_t start = begin / bytes * bytes; start < made; start += bytes) {
        write_spans(depth - 1, source, out + start, std::max<int64_t>(begin - start, 0),
                    std::min(made - start, bytes));
      }
      repeat_pattern(out + made, stop - made, out + begin, bytes, 0);
      begin = stop;
    }
  }

  // A level at a time. Not inlined, so that the recursion does not hold its buffers.
  [[gnu::noinline]] void write_whole_spans(size_t depth, const char* x, char* out,
                                           int64_t count) const {
    alignas(8) char staged[2][kStagedBytes];
    const int64_t source_bytes = count * levels_[depth - 1].source_bytes;
    for (size_t i = 0; i < depth; ++i) {
      const Level& level = levels_[i];
      char* to = i + 1 == depth ? out : staged[i % 2];
      repeat_rows(to, x, source_bytes / level.source_bytes, level.bytes, level.times);
      x = to;
    }
  }

  const Expand& p_;
  std::vector<Level> levels_;
};

}  // namespace

void run(const Expand& p, const Threads& threads) {
  if (p.tiling.size() == 0) return;
  const Expansion expansion(p);
  const int64_t bytes = p.tiling.size() * p.element_bytes;
  constexpr int64_t kPiece = 4096;
  threads.for_ranges(ceil_div(bytes, kPiece), 0.08 * kPiece, [&](int64_t first, int64_t last) {
    expansion.write(first * kPiece, std::min(last * kPiece, bytes));
  });
}

}  // namespace jaxops::cpu
