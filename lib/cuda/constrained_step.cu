#include "cuda/launch.h"
#include "cuda/select.cuh"
#include "cuda/team.cuh"

namespace jaxops::cuda {
namespace {

// Marks are made in shared memory if they fit.
JAXOPS_INLINE int64_t staged_mark_bytes(int64_t words) {
  const int64_t bytes = words * sizeof(uint32_t);
  return bytes <= kPortableSharedBytes ? bytes : 0;
}

// A block for each beam. `pyramids` is null if the rows are too short to have any.
template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    constrain_rows(const __grid_constant__ ConstrainedStep problem,
                   const __grid_constant__ ConstrainedRanking<T> ranking, const Normalizers sums,
                   char* pyramids, int group_log2) {
  const bool stages_marks = staged_mark_bytes(ranking.words);
  const int64_t row = blockIdx.x;
  const auto find_normalizer = [&] {
    if (problem.penalty == 1 || threadIdx.x < blockDim.x - kWarpSize) return 0.f;
    const auto state = ranking.row_state({}, sum_row(ranking, sums, row));
    return state.max + state.log_sum;
  };
  float* maxima = pyramids ? reinterpret_cast<float*>(pyramids + row * sums.row_bytes) : nullptr;
  uint32_t* staged = reinterpret_cast<uint32_t*>(dynamic_shared_memory());
  uint32_t* marks = stages_marks ? staged : ranking.marks_of(row);
  constrain_row(problem, ranking, row, marks, find_normalizer, maxima, group_log2, BlockTeam{});
  if (!stages_marks) return;
  __syncthreads();
  for (uint32_t i = 4 * threadIdx.x; i < ranking.words; i += 4 * blockDim.x)
    store_aligned(ranking.marks_of(row) + i,
                  load_shared(reinterpret_cast<Vector<uint32_t>*>(staged + i)));
}

template <class T>
cudaError_t launch_typed(const ConstrainedStep& p, Workspace workspace, cudaStream_t stream) {
  const int64_t rows = p.step.items * p.step.beams, words = mark_words(p.step.vocab);
  const int64_t mark_bytes = rows * words * sizeof(uint32_t);
  const Workspace rest{workspace.data + mark_bytes, workspace.bytes - mark_bytes};
  const ConstrainedRanking<T> ranking{
      {p.step}, reinterpret_cast<uint32_t*>(workspace.data), words, p.penalty};
  const SelectPlan plan = plan_selection<BeamRanking<T>>(p.step.beams, p.step.vocab, p.step.k);

  // One more warp finds the normaliser meanwhile.
  const int64_t wanted = std::max(int64_t{p.width} + p.banned_count, words / 8) + kWarpSize;
  const int64_t fitting = kMaxThreads / ceil_div(rows, multiprocessors());
  const int threads = round_up(std::max<int64_t>(std::min(wanted, fitting), 128), kWarpSize);
  return select(ranking, p.step.items, plan, true, rest, stream, [&] {
    return run(constrain_rows<T>, {rows, threads, staged_mark_bytes(words)}, stream, p, ranking,
               Normalizers::of(plan, true, rest.data), plan.levels ? rest.data : nullptr,
               plan.group_log2);
  });
}

}  // namespace

cudaError_t launch(const ConstrainedStep& p, Workspace workspace, cudaStream_t stream) {
  if (p.step.items == 0 || p.step.k == 0) return cudaSuccess;
  return visit_narrow_float(p.step.type,
                            [&]<class T>(T) { return launch_typed<T>(p, workspace, stream); });
}

}  // namespace jaxops::cuda
