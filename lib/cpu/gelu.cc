#include <cfenv>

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
  const GeluRow<T> kernel = float_kernels<T>().gelu_row;
  const T* tangent = static_cast<const T*>(p.tangent);
  for (int64_t row = begin / p.n, column = begin % p.n; begin < end; ++row, column = 0) {
    const int64_t size = p.bias.data ? smaller(p.n - column, end - begin) : end - begin;
    kernel(static_cast<const T*>(p.x) + begin, p.bias.data ? p.bias.row<T>(row) + column : nullptr,
           tangent ? tangent + begin : nullptr, size, p.approximate,
           static_cast<T*>(p.out) + begin);
    begin += size;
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
