#include "cuda/launch.h"
#include "cuda/select.cuh"

namespace jaxops::cuda {

cudaError_t launch(const BeamStep& p, Workspace workspace, cudaStream_t stream) {
  if (p.items == 0 || p.k == 0) return cudaSuccess;
  return visit_float(p.type, [&]<class T>(T) {
    const SelectPlan plan = plan_selection<BeamRanking<T>>(p.beams, p.vocab, p.k);
    return select(BeamRanking<T>{p}, p.items, plan, p.normalize, workspace, stream);
  });
}

}  // namespace jaxops::cuda
