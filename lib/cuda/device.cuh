// Launching, index arithmetic and warp reductions that all kernels share.
#pragma once

#include <cuda_runtime.h>

#include "core/divisor.h"
#include "cuda/intrinsics.cuh"
#include "cuda/launch.h"
#include "cuda/plans.h"

#define JAXOPS_TRY(call) \
  if (const cudaError_t error = (call); error != cudaSuccess) return error

namespace jaxops::cuda {

constexpr unsigned kAllLanes = 0xffffffffu;
constexpr int kMaxThreads = 1024;

inline int current_device() {
  int device = 0;
  cudaGetDevice(&device);
  return device;
}

// A failed query gives 1 here, and its error again at the launch that follows.
inline int device_attribute(cudaDeviceAttr attribute) {
  int value = 1;
  cudaDeviceGetAttribute(&value, attribute, current_device());
  return value;
}

inline int multiprocessors() { return device_attribute(cudaDevAttrMultiProcessorCount); }

// About as many threads as the GPU runs at once. Work on so few elements is all latency, and
// finishes soonest with a thread for each.
inline int64_t few_elements() { return acts_as_sm86 ? 1 : multiprocessors() * 2 * kMaxThreads; }

// Whether a result is too large for the next kernel to find in the cache.
inline bool outgrows_cache(int64_t bytes) {
  return acts_as_sm86 || 2 * bytes > device_attribute(cudaDevAttrL2CacheSize);
}

// Leaves room for a kernel's static shared memory.
inline int max_dynamic_shared_bytes() {
  if (acts_as_sm86) return kPortableSharedBytes;
  return device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - 12 * 1024;
}

struct Grid {
  int64_t blocks;
  int threads;
  int64_t shared_bytes = 0;
  int cluster = 1;  // blocks that run together, on sm_90 and later

  static Grid covering(int64_t work, int threads) { return {ceil_div(work, threads), threads}; }
};

// Allows `kernel` what the grid needs, and calls `use` with the launch's configuration.
template <class Kernel, class Use>
cudaError_t with_config(Kernel kernel, Grid grid, cudaStream_t stream, Use use) {
  if (grid.blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  if (grid.shared_bytes > 24 * 1024) {
    // Always the maximum, so that concurrent launches cannot lower it for each other.
    JAXOPS_TRY(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    max_dynamic_shared_bytes()));
  }
  if (grid.cluster > 8)
    JAXOPS_TRY(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.blocks),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .stream = stream,
                                  .attrs = &cluster,
                                  .numAttrs = grid.cluster > 1};
  return use(&config);
}

template <class... Parameters, class... Arguments>
cudaError_t run(void (*kernel)(Parameters...), Grid grid, cudaStream_t stream,
                const Arguments&... arguments) {
  if (grid.blocks == 0) return cudaSuccess;
  return with_config(kernel, grid, stream, [&](const cudaLaunchConfig_t* config) {
    return cudaLaunchKernelEx(config, kernel, arguments...);
  });
}

// For an op that works in place, where XLA has dropped the aliasing.
inline cudaError_t copy_unless_aliased(void* to, const void* from, int64_t bytes,
                                       cudaStream_t stream) {
  if (to == from || bytes == 0) return cudaSuccess;
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

// Hands out consecutive pieces of a workspace.
struct Carver {
  char* next;

  template <class T>
  JAXOPS_INLINE T* take(int64_t bytes) {
    next += bytes;
    return reinterpret_cast<T*>(next - bytes);
  }
};

// Kernels count a little past a size.
constexpr int64_t kMaxNarrowIndex = INT32_MAX - (1 << 20);

// Calls `visit` with the narrowest index type for `size`.
template <class Visit>
auto visit_index(int64_t size, Visit visit) {
  return size <= kMaxNarrowIndex ? visit(uint32_t{}) : visit(uint64_t{});
}

template <class Index>
__device__ Index global_thread() {
  return Index{blockIdx.x} * blockDim.x + threadIdx.x;
}

__device__ __forceinline__ int lane_id() { return threadIdx.x % kWarpSize; }

// Reduces over each aligned set of `lanes` lanes, a power of two. The whole warp must call it.
template <class T, class Combine>
__device__ __forceinline__ T reduce_lanes(T value, int lanes, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance < lanes) value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Combines each lane's value with those of all lower lanes. The whole warp must call it.
template <class T, class Combine>
__device__ __forceinline__ T scan_lanes(T value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T lower = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_id() >= distance) value = combine(lower, value);
  }
  return value;
}

template <class T>
__device__ __forceinline__ T sum_lanes(T value, int lanes = kWarpSize) {
  if constexpr (std::is_same_v<T, uint32_t>) {
    if (lanes == kWarpSize) return __reduce_add_sync(kAllLanes, value);
  }
  return reduce_lanes(value, lanes, [](T a, T b) { return a + b; });
}

__device__ __forceinline__ uint32_t count_lower_lanes(uint32_t lanes) {
  return __popc(lanes & ((1u << lane_id()) - 1));
}

// An exclusive scan over a block of any number of warps, which cub::BlockScan must know when it is
// compiled. It starts from `total`, which it advances. `warp_totals` is free again on return.
template <class T>
__device__ __forceinline__ T sum_lower_threads(T value, T* warp_totals, T& total) {
  const T through = scan_lanes(value, [](T a, T b) { return a + b; });
  const int warp = threadIdx.x / kWarpSize;
  if (lane_id() == kWarpSize - 1) warp_totals[warp] = through;
  __syncthreads();
  const T theirs = lane_id() < blockDim.x / kWarpSize ? warp_totals[lane_id()] : 0;
  const T before = total + sum_lanes(lane_id() < warp ? theirs : 0) + (through - value);
  total += sum_lanes(theirs);
  __syncthreads();
  return before;
}

__device__ __forceinline__ int floor_log2(uint32_t n) { return 31 - __clz(n); }

__device__ __forceinline__ double max_or_nan(double a, double b) { return a > b || a != a ? a : b; }

// NaN is the highest float.
template <class T>
__device__ __forceinline__ T higher(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    return max_or_nan(a, b);
  } else {
    return larger(a, b);
  }
}

template <class T>
__device__ __forceinline__ T highest_of_lanes(T value, int lanes = kWarpSize) {
  if constexpr (std::is_same_v<T, uint32_t>) {
    if (lanes == kWarpSize) return __reduce_max_sync(kAllLanes, value);
  } else if constexpr (std::is_same_v<T, float>) {
    if (lanes == kWarpSize)
      return score_of_rank<float>(__reduce_max_sync(kAllLanes, score_rank(value)));
  }
  return reduce_lanes(value, lanes, [](T a, T b) { return higher(a, b); });
}

__device__ __forceinline__ float fast_exp(float x) { return fast_exp2(x * kLog2e<float>); }
__device__ __forceinline__ double fast_exp2(double x) { return exp2(x); }
__device__ __forceinline__ double fast_exp(double x) { return exp(x); }

}  // namespace jaxops::cuda
