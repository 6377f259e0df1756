// A stable sort of each row's (value, index) pairs, best first, from the lowest digit up.
#pragma once

#include "cuda/radix_counts.cuh"

namespace jaxops::cuda {

template <class Bits, int kPerThread>
__global__ void __launch_bounds__(kRadixThreads)
    count_digits(const RadixTiles<Bits, kPerThread> tiles, int shift, uint32_t* counts) {
  Bits bits[kPerThread];
  tiles.load(bits);
  tiles.count(bits, shift, counts, [](Bits) { return true; });
}

constexpr int kRadixWarps = kRadixThreads / kWarpSize;

template <class Bits>
struct alignas(sizeof(Bits) < 8 ? 8 : 16) StagedPair {
  Bits value;
  int32_t index;
};

// Elements that land past the end of `out` are dropped.
template <class Bits, int kPerThread>
__global__ void __launch_bounds__(kRadixThreads, kPerThread > 8 || sizeof(Bits) == 8 ? 2 : 3)
    scatter_by_digit(const RadixTiles<Bits, kPerThread> tiles, int shift, const uint32_t* counts,
                     Pairs<Bits> out) {
  using PairScan = cub::BlockScan<uint64_t, kRadixThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ PairScan::TempStorage scan;
  __shared__ uint32_t tile_to_row[kDigits];
  Carver carver{dynamic_shared_memory()};
  auto* staged = carver.take<StagedPair<Bits>>(tiles.kSize * sizeof(StagedPair<Bits>));
  uint16_t* warp_counts = carver.take<uint16_t>(0);
  uint16_t* my_counts = warp_counts + threadIdx.x / kWarpSize * kDigits;

  Bits bits[kPerThread];
  tiles.load(bits);
  const auto [in_row, in_earlier_tiles] = tiles.totals(counts);
  static_assert(kDigits * sizeof(uint16_t) == kWarpSize * sizeof(uint4));
  reinterpret_cast<uint4*>(my_counts)[lane_id()] = {};
  __syncwarp();

  // The digit in the low byte, and above it the count of that digit earlier in the warp.
  uint32_t places[kPerThread];
#pragma unroll
  for (int e = 0; e < kPerThread; ++e) {
    const uint32_t digit = tiles.digit(bits[e], shift), same = lanes_with_same_byte(digit);
    const uint32_t place = my_counts[digit] + count_lower_lanes(same);
    __syncwarp();
    if (same >> lane_id() == 1) my_counts[digit] = place + 1;
    __syncwarp();
    places[e] = place * kDigits + digit;
  }
  __syncthreads();

  uint32_t in_tile = 0;
  if (threadIdx.x < kDigits) {
#pragma unroll
    for (int warp = 0; warp < kRadixWarps; ++warp)
      in_tile += warp_counts[warp * kDigits + threadIdx.x];
  }
  uint64_t starts;
  PairScan(scan).ExclusiveSum(uint64_t{in_row} << 32 | in_tile, starts);
  if (threadIdx.x < kDigits) {
    uint32_t start = starts;
    tile_to_row[threadIdx.x] = (starts >> 32) + in_earlier_tiles - start;
#pragma unroll
    for (int warp = 0; warp < kRadixWarps; ++warp) {
      const uint32_t count = warp_counts[warp * kDigits + threadIdx.x];
      warp_counts[warp * kDigits + threadIdx.x] = start;
      start += count;
    }
  }
  const uint32_t size = tiles.size();
  int32_t indices[kPerThread];
  const int32_t* given = tiles.pairs.indices + tiles.first();
#pragma unroll
  for (int e = 0; e < kPerThread; ++e) {
    const uint32_t position = tiles.position(e);
    indices[e] = tiles.pairs.indices && position < size ? given[position]
                                                        : tiles.tile() * tiles.kSize + position;
  }
  __syncthreads();

  // Sorting the tile in shared memory first makes the writes of each digit contiguous.
#pragma unroll
  for (int e = 0; e < kPerThread; ++e) {
    staged[my_counts[places[e] % kDigits] + places[e] / kDigits] = {bits[e], indices[e]};
  }
  __syncthreads();
  Bits* out_values = out.values + tiles.row() * out.size;
  int32_t* out_indices = out.indices + tiles.row() * out.size;
#pragma unroll
  for (int e = 0; e < kPerThread; ++e) {
    const uint32_t place = e * kRadixThreads + threadIdx.x;
    const StagedPair<Bits> pair = staged[place];
    const uint32_t slot = tile_to_row[tiles.digit(pair.value, shift)] + place;
    if (place < size && slot < out.size) {
      out_values[slot] = pair.value;
      out_indices[slot] = pair.index;
    }
  }
}

// The first pass writes buffers[0], and the last writes `out`.
template <class Bits, int kPerThread>
cudaError_t radix_sort(RadixTiles<Bits, kPerThread> tiles, Tally tally,
                       const Pairs<Bits> (&buffers)[2], Pairs<Bits> out, int digits,
                       cudaStream_t stream) {
  const int64_t shared_bytes =
      tiles.kSize * sizeof(StagedPair<Bits>) + kRadixWarps * kDigits * sizeof(uint16_t);
  for (int digit = 0; digit < digits; ++digit) {
    const Pairs<Bits> target = digit == digits - 1 ? out : buffers[digit % 2];
    JAXOPS_TRY(
        run(count_digits<Bits, kPerThread>, tiles.grid(), stream, tiles, 8 * digit, tally.counts));
    JAXOPS_TRY(total_counts(tiles, tally.counts, stream));
    JAXOPS_TRY(run(scatter_by_digit<Bits, kPerThread>, tiles.grid(shared_bytes), stream, tiles,
                   8 * digit, tally.counts, target));
    tiles.pairs = target;
  }
  return cudaSuccess;
}

}  // namespace jaxops::cuda
