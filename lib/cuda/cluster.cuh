// Whether blocks can run together as a cluster.
#pragma once

#include <map>
#include <tuple>

#include "cuda/device.cuh"

namespace jaxops::cuda {

constexpr int kMaxCluster = 16;

template <class Kernel>
int query_clusters(Kernel kernel, Grid grid) {
  cudaFuncAttributes attributes{};
  cudaFuncGetAttributes(&attributes, kernel);
  if (attributes.ptxVersion < 90) return 0;
  int clusters = 0;
  with_config(kernel, grid, nullptr, [&](const cudaLaunchConfig_t* config) {
    return cudaOccupancyMaxActiveClusters(&clusters, kernel, config);
  });
  return clusters;
}

// How many clusters of `blocks` this GPU, with the code that it runs, can hold at once.
template <class Kernel>
int clusters_at_once(Kernel kernel, int blocks, int threads, int64_t shared_bytes) {
  if (acts_as_sm86 || blocks > kMaxCluster || shared_bytes > max_dynamic_shared_bytes()) return 0;
  thread_local std::map<std::tuple<int, Kernel, int, int, int64_t>, int> answers;
  const auto [answer, is_new] =
      answers.try_emplace({current_device(), kernel, blocks, threads, shared_bytes});
  if (is_new) answer->second = query_clusters(kernel, {blocks, threads, shared_bytes, blocks});
  return answer->second;
}

}  // namespace jaxops::cuda
