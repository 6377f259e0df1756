// Divides many sums of equally many terms among threads.
#pragma once

#include "cuda/device.cuh"

namespace jaxops::cuda {

constexpr int kSumThreads = 256;  // or half or twice that, by how many teams a block has

// How many threads share each output, and how many outputs a block has.
struct SumSplit {
  int lanes_log2 = 0;
  int64_t teams = 1, columns = kSumThreads, parts = 1;
};

// Lanes share an output where its terms are adjacent. Teams, and then parts, share it where the
// outputs are too few to fill the GPU.
inline SumSplit split_sums(int64_t outputs, int64_t loads, int64_t load_bytes,
                           int64_t adjacent_loads, int64_t most_parts) {
  const int lanes_log2 = ceil_log2(std::min<int64_t>({adjacent_loads, loads / 4, kWarpSize}));
  // A few blocks more than the GPU runs at once would take twice as long, so counts round down.
  const int64_t resident = int64_t{multiprocessors()} * kMaxThreads;
  const int64_t wanted_teams =
      std::max<int64_t>(std::min(resident / outputs, loads / 4) >> lanes_log2, 1);
  // A team's loads are long enough for memory, unless the array is so small that it cannot matter.
  const int64_t team_bytes = std::clamp<int64_t>(outputs * loads * load_bytes >> 17, 1, 256);
  const int64_t least_columns =
      std::min(ceil_pow2(ceil_div(team_bytes, load_bytes << lanes_log2)), outputs);
  const int64_t threads = std::clamp<int64_t>(
      floor_pow2(wanted_teams * least_columns << lanes_log2), kSumThreads / 2, 2 * kSumThreads);
  const int64_t slots = threads >> lanes_log2;
  const int64_t columns = std::clamp(slots / floor_pow2(wanted_teams), least_columns, outputs);
  const int64_t teams = std::min(wanted_teams, slots / columns);
  // A second launch costs about as much as this many loads in a row.
  const bool splits = loads > 24 * teams << lanes_log2;
  const int64_t parts =
      std::min(wanted_teams / teams, resident / threads / ceil_div(outputs, columns));
  return {lanes_log2, teams, columns, splits ? std::clamp<int64_t>(parts, 1, most_parts) : 1};
}

}  // namespace jaxops::cuda
