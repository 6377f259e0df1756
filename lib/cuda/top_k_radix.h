#pragma once

#include "cuda/launch.h"

namespace jaxops::cuda {

// top_k for any k, at the cost of several passes over the rows (see RadixPlan).
cudaError_t launch_radix_top_k(const TopK& problem, Workspace workspace, cudaStream_t stream);

}  // namespace jaxops::cuda
