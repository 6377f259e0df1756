// Whether blocks can run together as a cluster.
#pragma once

#include <map>
#include <tuple>

#include "cuda/device.cuh"

namespace jaxops::cuda {

template <class Kernel>
bool query_cluster(Kernel kernel, Grid grid) {
  cudaFuncAttributes attributes{};
  cudaFuncGetAttributes(&attributes, kernel);
  if (attributes.ptxVersion < 90) return false;
  int clusters = 0;
  with_config(kernel, grid, nullptr, [&](const cudaLaunchConfig_t* config) {
    return cudaOccupancyMaxActiveClusters(&clusters, kernel, config);
  });
  return clusters > 0;
}

// Whether this GPU, and the code that it runs, can hold a cluster of `blocks`.
template <class Kernel>
bool fits_cluster(Kernel kernel, int blocks, int threads, int64_t shared_bytes) {
  if (acts_as_sm86 || shared_bytes > max_dynamic_shared_bytes()) return false;
  thread_local std::map<std::tuple<int, Kernel, int, int, int64_t>, bool> answers;
  const auto [answer, is_new] =
      answers.try_emplace({current_device(), kernel, blocks, threads, shared_bytes});
  if (is_new) answer->second = query_cluster(kernel, {blocks, threads, shared_bytes, blocks});
  return answer->second;
}

}  // namespace jaxops::cuda
