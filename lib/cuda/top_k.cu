#include "cuda/launch.h"
#include "cuda/select.cuh"
#include "cuda/top_k_radix.h"
#include "cuda/top_k_short.cuh"

namespace jaxops::cuda {

cudaError_t launch(const TopK& p, Workspace workspace, cudaStream_t stream) {
  if (p.rows == 0 || p.k == 0) return cudaSuccess;
  return visit_width(p.element_bytes, [&]<class Bits>(Bits) {
    const ValueRanking<Bits> ranking(p);
    const TopKMethod method = top_k_method<Bits>(p.n, p.k);
    if (method == TopKMethod::kCounting) return launch_counting_top_k(ranking, stream);
    if (method == TopKMethod::kWarps) return launch_warp_top_k(ranking, stream);
    if (method == TopKMethod::kRadix) return launch_radix_top_k(p, workspace, stream);
    SelectPlan plan = plan_selection<ValueRanking<Bits>>(1, p.n, p.k);
    // While the GPU has room to spare, a second launch costs more than a pyramid saves.
    if (p.n <= 8192 && p.rows <= 2 * multiprocessors()) plan.levels = plan.group_log2 = 0;
    return select(ranking, p.rows, plan, false, workspace, stream);
  });
}

}  // namespace jaxops::cuda
