// Finds the k-th value of each row a digit at a time, and copies the best k in their old order.
#pragma once

#include "cuda/radix_counts.cuh"

namespace jaxops::cuda {

struct Narrowed {
  RadixPlan::Progress progress;
  uint32_t ties_before;  // elements of earlier tiles with exactly the prefix
};

// Finds one more digit of the k-th value, from the tally of the last launch.
template <class Tiles>
__device__ __forceinline__ Narrowed narrow_prefix(const Tiles& tiles, Tally tally) {
  using PairScan = cub::BlockScan<uint64_t, kRadixThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ PairScan::TempStorage scan;
  __shared__ Narrowed narrowed;
  const RadixPlan::Progress known = tally.progress[blockIdx.x];
  const auto [in_row, in_earlier_tiles] = tiles.totals(tally.counts);
  uint64_t with_better_digit;
  PairScan(scan).ExclusiveSum(uint64_t{in_earlier_tiles} << 32 | in_row, with_better_digit);
  const uint32_t better = with_better_digit, better_before = with_better_digit >> 32;
  if (better < known.wanted && known.wanted <= better + in_row) {
    narrowed = {{known.prefix * kDigits + threadIdx.x, known.wanted - better,
                 known.taken_before + better_before},
                in_earlier_tiles};
  }
  __syncthreads();
  return narrowed;
}

// Counts the digits at `shift` of the elements that share their higher digits with the k-th value.
template <class Bits, int kPerThread>
__global__ void __launch_bounds__(kRadixThreads)
    count_candidates(const RadixTiles<Bits, kPerThread> tiles, int shift, uint32_t k,
                     Tally previous, Tally tally) {
  Bits bits[kPerThread];
  tiles.load(bits);
  RadixPlan::Progress progress{0, k, 0};
  if (previous.counts) progress = narrow_prefix(tiles, previous).progress;
  const RankOf<Bits> prefix = progress.prefix;
  tiles.count(bits, shift, tally.counts,
              [&](Bits x) { return tiles.key(x) >> shift >> 8 == prefix; });
  if (threadIdx.x == 0) tally.progress[blockIdx.x] = progress;
}

template <class Bits, int kPerThread>
__global__ void __launch_bounds__(kRadixThreads)
    keep_best(const RadixTiles<Bits, kPerThread> tiles, Tally tally, Pairs<Bits> out) {
  __shared__ RadixScan::TempStorage scan;
  Bits bits[kPerThread];
  tiles.load(bits);
  const auto [progress, ties_in_earlier_tiles] = narrow_prefix(tiles, tally);
  const RankOf<Bits> last = progress.prefix;

  // A tile's counts fit in 16 bits, so better elements and ties are scanned as one number.
  // Padding can only tie, and comes after all the ties that are wanted.
  constexpr uint32_t kTie = 1u << 16;
  uint32_t in_warp[kPerThread], warp_total = 0, before_warp;
#pragma unroll
  for (int e = 0; e < kPerThread; ++e) {
    in_warp[e] = warp_total;
    if (!__any_sync(kAllLanes, tiles.key(bits[e]) <= last)) continue;
    const uint32_t better = __ballot_sync(kAllLanes, tiles.key(bits[e]) < last);
    const uint32_t tied = __ballot_sync(kAllLanes, tiles.key(bits[e]) == last);
    in_warp[e] += count_lower_lanes(better) + kTie * count_lower_lanes(tied);
    warp_total += __popc(better) + kTie * __popc(tied);
  }
  RadixScan(scan).ExclusiveSum(lane_id() == kWarpSize - 1 ? warp_total : 0, before_warp);
  const int64_t first = tiles.row() * out.size + progress.taken_before;
#pragma unroll
  for (int e = 0; e < kPerThread; ++e) {
    if (tiles.key(bits[e]) > last) continue;
    const uint32_t before = before_warp + in_warp[e], ties = ties_in_earlier_tiles + before / kTie;
    if (tiles.key(bits[e]) == last && ties >= progress.wanted) continue;
    const int64_t slot = first + (before % kTie + smaller(ties, progress.wanted));
    out.values[slot] = bits[e];
    out.indices[slot] = tiles.tile() * tiles.kSize + tiles.position(e);
  }
}

template <class Bits, int kPerThread>
cudaError_t radix_select(const RadixTiles<Bits, kPerThread>& tiles, const Tally (&tallies)[2],
                         Pairs<Bits> out, cudaStream_t stream) {
  Tally previous{};
  for (int digit = sizeof(Bits) - 1; digit >= 0; --digit) {
    const Tally tally = tallies[digit % 2];
    JAXOPS_TRY(run(count_candidates<Bits, kPerThread>, tiles.grid(), stream, tiles, 8 * digit,
                   out.size, previous, tally));
    JAXOPS_TRY(total_counts(tiles, tally.counts, stream));
    previous = tally;
  }
  return run(keep_best<Bits, kPerThread>, tiles.grid(), stream, tiles, previous, out);
}

}  // namespace jaxops::cuda
