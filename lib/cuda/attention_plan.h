// How attention divides its work, and the workspace that follows. Plain C++, as cuda/plans.h is.
#pragma once

#include <algorithm>

#include "core/portable.h"

namespace jaxops::cuda {

// Queries that share one read of the keys and values: the rows of a tensor core's tile.
constexpr int kQueryRows = 16;
// A partial result is its weighted values, then their highest score and total weight, padded.
constexpr int kPartialExtra = 4;
// Splits fill at most this many, so that the workspace suits any GPU.
constexpr int kMaxFilledMultiprocessors = 256;

constexpr bool attention_has_kernel(int64_t size, int64_t positions, int element_bytes) {
  return element_bytes < 8 && size <= 256 && size * element_bytes % 16 == 0 && positions <= 1 << 26;
}

// A block takes a tile of one key head's queries, over all positions or one split of them.
struct AttentionPlan {
  int64_t tile_members, tile_beams;  // query heads and beams in a tile
  int64_t member_tiles, tiles;       // of a key head
  int64_t blocks, size, context_bytes;

  AttentionPlan(int64_t heads, int64_t beams, int64_t group, int64_t size, int64_t positions,
                int element_bytes)
      : tile_members(std::clamp<int64_t>(group, 1, kQueryRows)),
        tile_beams(std::clamp<int64_t>(beams, 1, kQueryRows / tile_members)),
        member_tiles(ceil_div(group, tile_members)),
        tiles(member_tiles * ceil_div(beams, tile_beams)),
        blocks(heads * tiles),
        size(size),
        context_bytes(2 * positions * size * element_bytes) {}

  int64_t rows() const { return tile_members * tile_beams; }

  // A launch that merges splits takes as long as a block reading about 96 KB.
  bool repays_merging(int64_t splits_without, int64_t splits_with) const {
    return context_bytes / splits_without - context_bytes / splits_with >= 96 * 1024;
  }

  // Splits fill an idle GPU.
  int64_t splits(int64_t multiprocessors) const {
    if (blocks == 0) return 1;
    const int64_t parts =
        std::clamp<int64_t>(std::min(multiprocessors / blocks, context_bytes / (32 * 1024)), 1, 32);
    return repays_merging(1, parts) ? parts : 1;
  }

  int64_t workspace_bytes(int64_t multiprocessors = kMaxFilledMultiprocessors) const {
    const int64_t parts = splits(multiprocessors);
    return parts == 1 ? 0 : blocks * parts * rows() * (size + kPartialExtra) * sizeof(float);
  }
};

}  // namespace jaxops::cuda
