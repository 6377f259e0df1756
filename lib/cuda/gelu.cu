#include "cuda/launch.h"
#include "cuda/math.cuh"
#include "cuda/vector.cuh"

namespace jaxops::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kVectors = 2;

template <class T>
__device__ __noinline__ const T* bias_of_row(const Gelu& p, int64_t row) {
  return p.bias.row<T>(row);
}

template <class T>
__device__ __forceinline__ Vector<T> bias_of_vector(const Gelu& p, const AnyDivisor& n,
                                                    int64_t first) {
  constexpr int N = Vector<T>::kSize;
  auto [row, column] = n.divide(first);
  const T* bias = p.bias.row<T>(row);
  if (n.value % N == 0) return load_aligned(bias + column);
  // Where most warps meet a row's end, they are faster if all their lanes act as if they did.
  if (n.value >= 2 * kWarpSize * N && column + 2 * N <= n.value)
    return load_unaligned(bias + column);
  Vector<T> vector;
  if (n.value >= N) {
    const int left = smaller<int64_t>(n.value - column, N);
    const T* next = p.bias.row<T>(row + (left < N)) - left;
#pragma unroll
    for (int e = 0; e < N; ++e) vector.element[e] = (e < left ? bias + column : next)[e];
    return vector;
  }
  const bool shares_bias = p.bias.is_same_for_rows(row, N);
#pragma unroll
  for (T& each : vector.element) {
    if (column == n.value) {
      column = 0;
      if (!shares_bias) bias = bias_of_row<T>(p, ++row);
    }
    each = bias[column++];
  }
  return vector;
}

// The first `vector_blocks` take vectors. The others take what remains, an element for each thread.
template <class T, bool kApproximate, bool kSlope, bool kBias>
__global__ void __launch_bounds__(kThreads)
    gelu(const __grid_constant__ Gelu p, const __grid_constant__ AnyDivisor n,
         uint32_t vector_blocks) {
  constexpr int kSize = Vector<T>::kSize, kStep = kThreads * kSize;
  const auto apply = [](Real<T> x, T tangent) {
    const GeluTail<ThreadMath<Real<T>>, T, kApproximate> tail(x);
    return kSlope ? tail.slope() * widen(tangent) : tail.value();
  };
  const T *xs = static_cast<const T*>(p.x),
          *tangents = kSlope ? static_cast<const T*>(p.tangent) : xs;
  T* out = static_cast<T*>(p.out);
  if (blockIdx.x >= vector_blocks) {
    const int64_t i =
        int64_t{vector_blocks} * (kVectors * kStep - kThreads) + global_thread<int64_t>();
    if (i >= p.rows * p.n) return;
    const T x = xs[i], tangent = tangents[i];
    const auto [row, column] = n.divide(i);
    out[i] =
        narrow<T>(apply(kBias ? widen(x) + widen(p.bias.row<T>(row)[column]) : widen(x), tangent));
    return;
  }

  const int64_t first = int64_t{blockIdx.x} * (kVectors * kStep) + threadIdx.x * kSize;
  Vector<T> x[kVectors], tangent[kVectors], bias[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    x[v] = load_aligned(xs + first + v * kStep);
    tangent[v] = kSlope ? load_aligned(tangents + first + v * kStep) : x[v];
  }
#pragma unroll
  for (int v = 0; kBias && v < kVectors; ++v) bias[v] = bias_of_vector<T>(p, n, first + v * kStep);
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    Vector<Real<T>, kSize> values;
#pragma unroll
    for (int e = 0; e < kSize; ++e) values.element[e] = widen(x[v].element[e]);
    if (kBias) add_to(values, bias[v]);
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
    const int64_t size = p.rows * p.n, block_size = kVectors * kThreads * Vector<T>::kSize;
    // Vectors are slow to start where each spans several rows of a bias.
    const int64_t few = few_elements() * (p.bias.data && p.n < Vector<T>::kSize ? 3 : 1) / 2;
    const int64_t vector_blocks = size <= few ? 0 : size / block_size;
    const int64_t blocks = vector_blocks + ceil_div(size - vector_blocks * block_size, kThreads);
    return run(kernel, {blocks, kThreads}, stream, p, AnyDivisor(p.n), vector_blocks);
  });
}

}  // namespace jaxops::cuda
