// Tiles of rows and the counts of their digits, which the radix select and the radix sort share.
#pragma once

#include <cub/block/block_scan.cuh>

#include "cuda/device.cuh"

namespace jaxops::cuda {

constexpr int kDigits = RadixPlan::kDigits;
constexpr int kRadixThreads = 512;
using RadixScan = cub::BlockScan<uint32_t, kRadixThreads, cub::BLOCK_SCAN_WARP_SCANS>;

template <class Bits>
struct Pairs {
  Bits* values;
  int32_t* indices;  // null where each element's index is its position
  uint32_t size;     // of a row
};

struct Tally {
  uint32_t* counts;               // [rows, tiles + 1, kDigits]
  RadixPlan::Progress* progress;  // [rows, tiles]
};

// Up to this many tiles in a row, each block adds up the counts itself. Past it, a launch in
// between turns them into running totals.
constexpr uint32_t kMaxUnscannedTiles = 32;

template <class Bits, int kPerThread>
struct RadixTiles {
  static constexpr uint32_t kSize = kPerThread * kRadixThreads;

  Pairs<Bits> pairs;
  TotalOrder<Bits> order;
  Divisor<uint32_t> per_row;
  int64_t rows;

  RadixTiles(Pairs<Bits> pairs, TotalOrder<Bits> order, int64_t rows)
      : pairs(pairs), order(order), per_row(ceil_div(pairs.size, kSize)), rows(rows) {}

  Grid grid(int64_t shared_bytes = 0) const {
    return {rows * per_row.value, kRadixThreads, shared_bytes};
  }

  __device__ int64_t row() const { return per_row.divide(blockIdx.x).quotient; }
  __device__ uint32_t tile() const { return per_row.divide(blockIdx.x).remainder; }
  __device__ uint32_t size() const { return smaller(kSize, pairs.size - tile() * kSize); }
  __device__ int64_t first() const { return row() * pairs.size + tile() * kSize; }
  __device__ int64_t row_counts() const { return row() * (per_row.value + 1) * kDigits; }

  // Where a thread's element lies in the tile. Each warp has a contiguous part.
  __device__ static uint32_t position(int element) {
    return (threadIdx.x - lane_id()) * kPerThread + lane_id() + element * kWarpSize;
  }

  // Pads the tile with the worst value, which a stable sort leaves at its end.
  __device__ __forceinline__ void load(Bits (&bits)[kPerThread]) const {
    const Bits* values = pairs.values + first() + position(0);
    const int32_t remaining = size() - position(0);
    const Bits worst = order.value(0);
#pragma unroll
    for (int e = 0; e < kPerThread; ++e)
      bits[e] = e * kWarpSize < remaining ? values[e * kWarpSize] : worst;
  }

  // Lowest for the best element.
  __device__ RankOf<Bits> key(Bits bits) const { return ~order.rank(bits) >> order.kPadding; }
  __device__ uint32_t digit(Bits bits, int shift) const {
    return key(bits) >> shift & (kDigits - 1);
  }

  struct Totals {
    uint32_t in_row, in_earlier_tiles;
  };

  // Thread d gets the totals of digit d, and later threads get zeros.
  __device__ __forceinline__ Totals totals(const uint32_t* counts) const {
    Totals totals{};
    if (threadIdx.x >= kDigits) return totals;
    counts += row_counts() + threadIdx.x;
    const uint32_t mine = tile(), tiles = per_row.value;
    if (tiles > kMaxUnscannedTiles) return {counts[tiles * kDigits], counts[mine * kDigits]};
#pragma unroll 8
    for (uint32_t other = 0; other < tiles; ++other) {
      const uint32_t count = counts[other * kDigits];
      totals.in_row += count;
      totals.in_earlier_tiles += other < mine ? count : 0;
    }
    return totals;
  }

  // Writes how many of the tile's elements that `counted` accepts have each digit.
  template <class Counted>
  __device__ __forceinline__ void count(const Bits (&bits)[kPerThread], int shift, uint32_t* counts,
                                        Counted counted) const {
    __shared__ uint32_t histogram[kDigits];
    if (threadIdx.x < kDigits) histogram[threadIdx.x] = 0;
    __syncthreads();
    const uint32_t end = size();
#pragma unroll
    for (int e = 0; e < kPerThread; ++e) {
      if (position(e) < end && counted(bits[e])) atomicAdd(&histogram[digit(bits[e], shift)], 1u);
    }
    __syncthreads();
    if (threadIdx.x < kDigits)
      counts[row_counts() + tile() * kDigits + threadIdx.x] = histogram[threadIdx.x];
  }
};

// A block takes a few digits of one row, and splits the tiles among its threads.
constexpr int kScanDigits = 8, kScanParts = kMaxThreads / kScanDigits;

static __global__ void __launch_bounds__(kMaxThreads)
    scan_tile_counts(uint32_t* counts, uint32_t tiles) {
  __shared__ uint32_t sums[kScanParts][kScanDigits];
  constexpr int kRowBlocks = kDigits / kScanDigits;
  const uint32_t column = threadIdx.x % kScanDigits, part = threadIdx.x / kScanDigits;
  counts += int64_t{blockIdx.x / kRowBlocks} * (tiles + 1) * kDigits +
            blockIdx.x % kRowBlocks * kScanDigits + column;
  const uint32_t length = (tiles + kScanParts - 1) / kScanParts;
  const uint32_t begin = smaller(part * length, tiles), end = smaller(begin + length, tiles);
  uint32_t sum = 0;
#pragma unroll 8
  for (uint32_t tile = begin; tile < end; ++tile) sum += counts[tile * kDigits];
  sums[part][column] = sum;
  __syncthreads();
  if (begin == end) return;
  uint32_t before = 0;
#pragma unroll 8
  for (uint32_t earlier = 0; earlier < part; ++earlier) before += sums[earlier][column];
  constexpr int kBatch = 8;
  for (uint32_t tile = begin; tile < end; tile += kBatch) {
    uint32_t batch[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) batch[b] = tile + b < end ? counts[(tile + b) * kDigits] : 0;
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (tile + b < end) counts[(tile + b) * kDigits] = before;
      before += batch[b];
    }
  }
  if (end == tiles) counts[tiles * kDigits] = before;
}

template <class Tiles>
cudaError_t total_counts(const Tiles& tiles, uint32_t* counts, cudaStream_t stream) {
  if (tiles.per_row.value <= kMaxUnscannedTiles) return cudaSuccess;
  return run(scan_tile_counts, {tiles.rows * (kDigits / kScanDigits), kMaxThreads}, stream, counts,
             tiles.per_row.value);
}

}  // namespace jaxops::cuda
