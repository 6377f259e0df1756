// What lib/cuda offers: one launcher for each problem. None allocates or synchronises.
#pragma once

#include <cuda_runtime_api.h>

#include "core/beam_advance.h"
#include "core/beam_decode.h"
#include "core/beam_step.h"
#include "core/expand.h"
#include "core/gather.h"
#include "core/gelu.h"
#include "core/sequence_expand.h"
#include "core/softmax.h"
#include "core/top_k.h"

namespace jaxops::cuda {

// `workspace` must have the size that cuda/plans.h gives for each item.
cudaError_t launch(const TopK& problem, Workspace workspace, cudaStream_t stream);
cudaError_t launch(const BeamStep& problem, Workspace workspace, cudaStream_t stream);
cudaError_t launch(const BeamAdvance& problem, Workspace workspace, cudaStream_t stream);
cudaError_t launch(const BeamDecode& problem, Workspace workspace, cudaStream_t stream);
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
