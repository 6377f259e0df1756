#include "cuda/launch.h"
#include "cuda/math.cuh"
#include "cuda/vector.cuh"

namespace jaxops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kVectors = 2;

template <class T>
__device__ __noinline__ T bias_of_element(const Gelu& p, const AnyDivisor& n, int64_t index) {
  const auto [row, column] = n.divide(index);
  return p.bias.row<T>(row)[column];
}

template <class T>
__device__ __forceinline__ Vector<T> bias_of_vector(const Gelu& p, const AnyDivisor& n,
                                                    int64_t first) {
  const auto [row, column] = n.divide(first);
  const T* bias = p.bias.row<T>(row) + column;
  if (n.value % Vector<T>::kSize == 0) return load_aligned(bias);
  if (column + 2 * Vector<T>::kSize <= n.value) return load_unaligned(bias);
  Vector<T> vector;
#pragma unroll
  for (int e = 0; e < vector.kSize; ++e) vector.element[e] = bias_of_element<T>(p, n, first + e);
  return vector;
}

template <class T, bool kApproximate, bool kSlope, bool kBias>
__global__ void __launch_bounds__(kThreads)
    gelu(const __grid_constant__ Gelu p, const __grid_constant__ AnyDivisor n) {
  constexpr int kSize = Vector<T>::kSize, kStep = kThreads * kSize;
  const auto apply = [](Real<T> x, T tangent) {
    const GeluTail<ThreadMath<Real<T>>, T, kApproximate> tail(x);
    return kSlope ? tail.slope() * widen(tangent) : tail.value();
  };
  const T *xs = static_cast<const T*>(p.x),
          *tangents = kSlope ? static_cast<const T*>(p.tangent) : xs;
  T* out = static_cast<T*>(p.out);
  const int64_t begin = int64_t{blockIdx.x} * (kVectors * kStep), size = p.rows * p.n;
  // The last block goes an element at a time.
  if (begin + kVectors * kStep > size) {
#pragma unroll 4
    for (int64_t i = begin + threadIdx.x; i < size; i += kThreads) {
      out[i] = narrow<T>(apply(
          kBias ? widen(xs[i]) + widen(bias_of_element<T>(p, n, i)) : widen(xs[i]), tangents[i]));
    }
    return;
  }

  const int64_t first = begin + threadIdx.x * kSize;
  Vector<T> x[kVectors], tangent[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    x[v] = load_aligned(xs + first + v * kStep);
    tangent[v] = kSlope ? load_aligned(tangents + first + v * kStep) : x[v];
  }
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    Vector<Real<T>, kSize> values;
#pragma unroll
    for (int e = 0; e < kSize; ++e) values.element[e] = widen(x[v].element[e]);
    if (kBias) add_to(values, bias_of_vector<T>(p, n, first + v * kStep));
#pragma unroll
    for (int e = 0; e < kSize; ++e)
      values.element[e] = apply(values.element[e], tangent[v].element[e]);
    store_aligned(out + first + v * kStep, narrow_all<T>(values.element));
  }
}

template <class T, bool kApproximate, bool kSlope>
auto choose_kernel(const Gelu& p) {
  return p.bias.data ? gelu<T, kApproximate, kSlope, true> : gelu<T, kApproximate, kSlope, false>;
}

}  // namespace

cudaError_t launch(const Gelu& p, Workspace, cudaStream_t stream) {
  return visit_float(p.type, [&]<class T>(T) {
    const auto kernel =
        p.approximate
            ? (p.tangent ? choose_kernel<T, true, true>(p) : choose_kernel<T, true, false>(p))
            : (p.tangent ? choose_kernel<T, false, true>(p) : choose_kernel<T, false, false>(p));
    return run(kernel, {ceil_div(p.rows * p.n, kVectors * kThreads * Vector<T>::kSize), kThreads},
               stream, p, AnyDivisor(p.n));
  });
}

}  // namespace jaxops::cuda
