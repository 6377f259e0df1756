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
        run_bytes_(block_bytes_ * blocks_.run),
        spans_(blocks_.outer) {}

  // A run that fits in the cache is put together once, and its repeats are copied from that.
  void write(int64_t begin, int64_t end) const {
    if (spans_.times == 1 || run_bytes_ > 1 << 18) return write_blocks(begin, end);
    const int64_t span = run_bytes_ * spans_.times;
    while (begin < end) {
      if (const int64_t written = write_short_spans(begin, end)) {
        begin += written;
        continue;
      }
      const int64_t stop = std::min(end, (begin / span + 1) * span);
      const int64_t made = std::min(stop, begin + run_bytes_);
      write_blocks(begin, made);
      repeat_pattern(out_ + made, stop - made, out_ + begin, run_bytes_, 0);
      begin = stop;
    }
  }

 private:
  const char* first_row(int64_t run) const {
    return x_ + runs_.offset(run) * blocks_.run * row_bytes_;
  }

  // A span is a run and its repeats. Many short runs are put together at once, and then repeated as
  // rows are. Returns the bytes written, which are whole spans or none.
  int64_t write_short_spans(int64_t at, int64_t end) const {
    char runs[8192];
    const int64_t span = run_bytes_ * spans_.times, index = at / span;
    const int64_t count = std::min<int64_t>(
        {(end - at) / span, spans_.run - index % spans_.run, std::ssize(runs) / run_bytes_});
    if (at % span != 0 || count < 2) return 0;
    repeat_rows(runs, first_row(index * spans_.times), count * blocks_.run, row_bytes_,
                blocks_.times);
    repeat_rows(out_ + at, runs, count, run_bytes_, spans_.times);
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
  const Blocks spans_;  // the same view one level up, where a run is the row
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
