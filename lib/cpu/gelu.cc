#include <cfenv>

#include "cpu/rows.h"
#include "cpu/run.h"
#include "cpu/simd.h"

namespace jaxops::cpu {
namespace {

// XLA's threads flush subnormals, and a bfloat16 result can be one.
class KeepSubnormals {
 public:
  KeepSubnormals() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~KeepSubnormals() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

template <class T>
void run_elements(const Gelu& p, int64_t begin, int64_t end) {
  const auto run_span = [&](int64_t size, const T* bias) {
    const T* tangent = p.tangent ? static_cast<const T*>(p.tangent) + begin : nullptr;
    float_kernels<T>().gelu_row(static_cast<const T*>(p.x) + begin, bias, tangent, size,
                                p.approximate, static_cast<T*>(p.out) + begin);
    begin += size;
  };
  if (!p.bias.data) return run_span(end - begin, nullptr);

  // Short rows would leave vectors half empty, so their bias is repeated to cover several.
  constexpr int64_t kSpan = 512;
  if (p.n < kSpan && end - begin > kSpan && p.bias.is_same_for_all_rows()) {
    T repeated[2 * kSpan];
    repeat_pattern(reinterpret_cast<char*>(repeated), sizeof(repeated),
                   static_cast<const char*>(p.bias.data), p.n * sizeof(T), 0);
    while (begin < end) run_span(smaller(kSpan, end - begin), repeated + begin % p.n);
  }
  for (int64_t row = begin / p.n, column = begin % p.n; begin < end; ++row, column = 0)
    run_span(smaller(p.n - column, end - begin), p.bias.row<T>(row) + column);
}

}  // namespace

void run(const Gelu& p, const Threads& threads) {
  constexpr int64_t kPiece = 256;
  const int64_t size = p.rows * p.n;
  visit_float(p.type, [&]<class T>(T) {
    threads.for_ranges(ceil_div(size, kPiece), 0.4 * kPiece, [&](int64_t begin, int64_t end) {
      std::conditional_t<std::is_same_v<T, BFloat16>, KeepSubnormals, std::false_type> mode
          [[maybe_unused]];
      run_elements<T>(p, begin * kPiece, smaller(end * kPiece, size));
    });
  });
}

}  // namespace jaxops::cpu
