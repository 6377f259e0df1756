#include "cpu/repeat_rows.h"
#include "cpu/run.h"
#include "cpu/tiled_blocks.h"

namespace jaxops::cpu {
namespace {

class Expansion {
 public:
  explicit Expansion(const Expand& p)
      : x_(static_cast<const char*>(p.x)),
        out_(static_cast<char*>(p.out)),
        blocks_(p.tiling),
        runs_(Walk::to_small(blocks_.outer)),
        row_bytes_(blocks_.width * p.element_bytes),
        block_bytes_(row_bytes_ * blocks_.times),
        run_bytes_(block_bytes_ * blocks_.run) {
    Tiling rest = blocks_.outer;
    for (int64_t bytes = run_bytes_, rows = blocks_.run;
         !rest.factors.empty() && bytes <= 1 << 18;) {
      const int64_t times = rest.take_inner(true), spans = rest.take_inner(false);
      levels_.push_back({bytes, rows, times, spans});
      bytes *= times * spans, rows *= spans;
    }
  }

  void write(int64_t begin, int64_t end) const { write_levels(levels_.size(), begin, end); }

 private:
  // A pattern that fits in the cache, made from some rows of the small array. With its repeats it
  // is a span. The first level's pattern is a run, and a later one's is the spans of the level
  // before.
  struct Level {
    int64_t bytes, rows, times, spans;
  };

  const char* first_row(int64_t run) const {
    return x_ + runs_.offset(run) * blocks_.run * row_bytes_;
  }

  // Each pattern is put together once, and its repeats are copied from that.
  void write_levels(size_t depth, int64_t begin, int64_t end) const {
    if (depth == 0) return write_blocks(begin, end);
    const int64_t pattern = levels_[depth - 1].bytes, span = pattern * levels_[depth - 1].times;
    while (begin < end) {
      if (const int64_t written = write_short_spans(depth, begin, end)) {
        begin += written;
        continue;
      }
      const int64_t stop = std::min(end, (begin / span + 1) * span);
      const int64_t made = std::min(stop, begin + pattern);
      write_levels(depth - 1, begin, made);
      repeat_pattern(out_ + made, stop - made, out_ + begin, pattern, 0);
      begin = stop;
    }
  }

  // Puts many short patterns together at once, a level at a time. Returns the bytes written, which
  // are whole spans or none.
  [[gnu::noinline]] int64_t write_short_spans(size_t depth, int64_t at, int64_t end) const {
    constexpr int64_t kStaged = 8192;
    const Level& top = levels_[depth - 1];
    const int64_t span = top.bytes * top.times;
    const int64_t count =
        std::min({(end - at) / span, top.spans - at / span % top.spans, kStaged / top.bytes});
    if (at % span != 0 || count < 2) return 0;
    char staged[2][kStaged];
    repeat_rows(staged[0], first_row(at / run_bytes_), count * top.rows, row_bytes_, blocks_.times);
    for (size_t i = 0; i < depth; ++i) {
      const Level& level = levels_[i];
      repeat_rows(i + 1 == depth ? out_ + at : staged[1 - i % 2], staged[i % 2],
                  count * top.rows / level.rows, level.bytes, level.times);
    }
    return count * span;
  }

  void write_blocks(int64_t at, int64_t end) const {
    while (at < end) {
      const int64_t block = at / block_bytes_, into = at % block_bytes_, run = blocks_.run;
      const char* row = first_row(block / run) + block % run * row_bytes_;
      const int64_t whole = into ? 0 : std::min((end - at) / block_bytes_, run - block % run);
      const int64_t size = whole ? whole * block_bytes_ : std::min(block_bytes_ - into, end - at);
      if (!whole) repeat_pattern(out_ + at, size, row, row_bytes_, into % row_bytes_);
      repeat_rows(out_ + at, row, whole, row_bytes_, blocks_.times);
      at += size;
    }
  }

  const char* x_;
  char* out_;
  const Blocks blocks_;
  const Walk runs_;
  const int64_t row_bytes_, block_bytes_, run_bytes_;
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
