// What lib/cuda offers: one launcher for each problem. None allocates or synchronises.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>

#include "core/problems.h"

namespace jaxops::cuda {

// For tests: no clusters, the shared memory of the smallest supported GPU, and no array that counts
// as small, so that small inputs reach the kernels for large ones.
inline std::atomic<bool> acts_as_sm86 = false;

// `workspace` must have the size that cuda/plans.h gives for each item.
cudaError_t launch(const TopK& problem, Workspace workspace, cudaStream_t stream);
cudaError_t launch(const BeamStep& problem, Workspace workspace, cudaStream_t stream);
cudaError_t launch(const ConstrainedStep& problem, Workspace workspace, cudaStream_t stream);
cudaError_t launch(const BeamAdvance& problem, Workspace workspace, cudaStream_t stream);
cudaError_t launch(const BeamDecode& problem, Workspace workspace, cudaStream_t stream);
cudaError_t launch(const Attention& problem, Workspace workspace, cudaStream_t stream);
cudaError_t launch(const Reorder& problem, Workspace workspace, cudaStream_t stream);
cudaError_t launch(const Gather& problem, Workspace workspace, cudaStream_t stream);
cudaError_t launch(const ScatterAdd& problem, Workspace workspace, cudaStream_t stream);
cudaError_t launch(const Softmax& problem, Workspace workspace, cudaStream_t stream);
cudaError_t launch(const Gelu& problem, Workspace workspace, cudaStream_t stream);
cudaError_t launch(const Expand& problem, Workspace workspace, cudaStream_t stream);
cudaError_t launch(const SumTiles& problem, Workspace workspace, cudaStream_t stream);
cudaError_t launch(const SequenceExpand& problem, Workspace workspace, cudaStream_t stream);
cudaError_t launch(const SumRepeats& problem, Workspace workspace, cudaStream_t stream);
cudaError_t launch(const RunningTotal& problem, Workspace workspace, cudaStream_t stream);

}  // namespace jaxops::cuda
