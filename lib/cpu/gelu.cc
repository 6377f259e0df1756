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

  // Short rows would leave vectors half empty, so a bias that they share is repeated.
  constexpr int64_t kSpan = 512;
  const int64_t sharing = p.bias.axes && p.bias.strides[0] == 0 ? p.bias.sizes[0].value : 1;
  while (begin < end) {
    const int64_t row = begin / p.n, stop = smaller(end, (row / sharing + 1) * sharing * p.n);
    const T* bias = p.bias.row<T>(row);
    T repeated[2 * kSpan];
    int64_t available = p.n;
    if (p.n < kSpan && sharing > 1) {
      available = smaller(kSpan, stop - begin) + p.n;
      repeat_pattern(reinterpret_cast<char*>(repeated), available * sizeof(T),
                     reinterpret_cast<const char*>(bias), p.n * sizeof(T), 0);
      bias = repeated;
    }
    while (begin < stop) {
      const int64_t column = begin % p.n;
      run_span(std::min({available - column, stop - begin, larger(kSpan, p.n)}), bias + column);
    }
  }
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
