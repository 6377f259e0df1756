#include "cuda/launch.h"
#include "cuda/select.cuh"

namespace jaxops::cuda {
namespace {

constexpr int kThreads = 256, kMaxCountedCandidates = 32;

// For items too small to be worth a block each. A thread takes a candidate, whose place is the
// count of those above it.
template <class T>
__global__ void __launch_bounds__(kThreads)
    step_by_counting(const BeamRanking<T> ranking, const Normalizers sums, Divisor<uint32_t> vocab,
                     Divisor<uint32_t> beams, uint32_t block_items) {
  using Ranking = BeamRanking<T>;
  __shared__ typename Ranking::RowState states[kThreads];
  __shared__ typename Ranking::Key keys[kThreads];
  const int64_t first_item = int64_t{blockIdx.x} * block_items,
                first_row = first_item * beams.value;
  const uint32_t rows =
      smaller<int64_t>(block_items, ranking.problem.items - first_item) * beams.value;
  const auto [row, token] = vocab.divide(threadIdx.x);
  const auto [item, beam] = beams.divide(row);
  const T logit = row < rows ? ranking.elements()[first_row * vocab.value + threadIdx.x] : T{};
  score_rows(ranking, sums, first_row, rows, states);
  __syncthreads();
  if (row < rows)
    keys[threadIdx.x] = Ranking::key(states[row], beam,
                                     Ranking::visible(states[row], widen(logit), token, 0), token);
  __syncthreads();
  if (row >= rows) return;
  const uint32_t n = beams.value * vocab.value,
                 above = count_above(keys + item * n, n, keys[threadIdx.x]);
  if (above < ranking.problem.k)
    ranking.write((first_item + item) * ranking.problem.k + above, keys[threadIdx.x]);
}

template <class T>
cudaError_t launch_counting_step(const BeamStep& p, cudaStream_t stream) {
  const int64_t n = p.beams * p.vocab,
                block_items = std::min(kThreads / n, ceil_div(p.items, multiprocessors()));
  const int threads = round_up(block_items * n, kWarpSize);
  return run(step_by_counting<T>, {ceil_div(p.items, block_items), threads}, stream,
             BeamRanking<T>{p}, Normalizers::of({.n = p.vocab}, p.normalize, nullptr),
             Divisor<uint32_t>(p.vocab), Divisor<uint32_t>(p.beams), block_items);
}

}  // namespace

cudaError_t launch(const BeamStep& p, Workspace workspace, cudaStream_t stream) {
  if (p.items == 0 || p.k == 0) return cudaSuccess;
  return visit_float(p.type, [&]<class T>(T) {
    if (p.beams * p.vocab <= kMaxCountedCandidates) return launch_counting_step<T>(p, stream);
    const SelectPlan plan = plan_selection<BeamRanking<T>>(p.beams, p.vocab, p.k);
    return select(BeamRanking<T>{p}, p.items, plan, p.normalize, workspace, stream);
  });
}

}  // namespace jaxops::cuda
