// Which queries a block of attention takes, and its list of the distinct keys that they can see.
#pragma once

#include "cuda/attention_partial.cuh"
#include "cuda/attention_tile.cuh"

namespace jaxops::cuda {

// Candidates that a thread examines for each list.
constexpr int kCandidates = 2;

struct AttentionShape {
  Splits splits;
  Divisor<uint32_t> tiles, member_tiles, heads, items, tile_members;
  int tile_beams, beams_log2, rows;
  float scale;
  uint32_t inbox_offset;  // in shared memory
};

struct QueryTile {
  uint32_t call, item, head, first_beam, first_member;

  __device__ QueryTile(const AttentionShape& shape, uint32_t index) {
    const auto [of_head, tile] = shape.tiles.divide(index);
    const auto [beam_tile, member_tile] = shape.member_tiles.divide(tile);
    const auto [of_item, in_item] = shape.heads.divide(of_head);
    call = shape.items.divide(of_item).quotient, item = of_item, head = in_item;
    first_beam = beam_tile * shape.tile_beams;
    first_member = member_tile * shape.tile_members.value;
  }

  struct Row {
    uint32_t beam, member;
    bool exists;
  };

  __device__ Row row(const Attention& p, const AttentionShape& shape, uint32_t index) const {
    const auto [beam, member] = shape.tile_members.divide(index);
    return {first_beam + beam, first_member + member,
            index < shape.rows && first_beam + beam < p.beams && first_member + member < p.group};
  }
};

// Candidates are the prompt's positions, padded to whole warps, and then each generated position
// for each of the tile's beams. Splits take turns at them, a warp's worth at a time.
template <class T>
class EntryLister {
 public:
  __device__ EntryLister(const Attention& p, const AttentionShape& shape, const QueryTile& tile,
                         uint32_t split)
      : p_(p),
        shape_(shape),
        tile_(tile),
        split_(split),
        prompt_end_(round_up(p.prompt, kWarpSize)),
        beam_(lane_id() & ((1 << shape.beams_log2) - 1)),
        has_beam_(beam_ < shape.tile_beams && tile.first_beam + beam_ < p.beams),
        mask_(reinterpret_cast<const uint8_t*>(p.prompt_mask) + int64_t{tile.item} * p.prompt),
        slots_(p.slots(tile.item, tile.first_beam + beam_)) {}

  __device__ bool has_round(int round, const AttentionHead& at) const {
    const uint32_t first = round * kCandidates * blockDim.x * shape_.splits.count.value;
    return at.valid && first + split_ * kWarpSize < prompt_end_ + (at.length << shape_.beams_log2);
  }

  // Starts the loads that `list` needs. They do not wait for the cache's length.
  __device__ __forceinline__ void fetch(int round) {
#pragma unroll
    for (int c = 0; c < kCandidates; ++c) {
      const uint32_t index = candidate(round, c), t = (index - prompt_end_) >> shape_.beams_log2;
      fetched_[c] = 0;
      if (index < p_.prompt) {
        fetched_[c] = mask_[index];
      } else if (index >= prompt_end_ && t < p_.capacity && has_beam_) {
        fetched_[c] = slots_[t];
      }
    }
  }

  // Returns the number of entries. Its first barrier also ends the reading of the last list.
  __device__ __forceinline__ int list(int round, const AttentionHead& at, Entry* entries,
                                      uint32_t* counts) const {
    const int warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize;
    Entry mine[kCandidates];
    uint32_t listed[kCandidates];
#pragma unroll
    for (int c = 0; c < kCandidates; ++c) {
      mine[c] = entry(candidate(round, c), fetched_[c], at);
      listed[c] = __ballot_sync(kAllLanes, mine[c].beams != 0);
      if (lane_id() == 0) counts[c * warps + warp] = __popc(listed[c]);
    }
    __syncthreads();
    uint32_t total = 0;
#pragma unroll
    for (int c = 0; c < kCandidates; ++c) {
      const uint32_t count = lane_id() < warps ? counts[c * warps + lane_id()] : 0;
      const uint32_t before = total + sum_lanes(lane_id() < warp ? count : 0);
      if (mine[c].beams) entries[before + count_lower_lanes(listed[c])] = mine[c];
      total += sum_lanes(count);
    }
    __syncthreads();
    return total;
  }

 private:
  __device__ uint32_t candidate(int round, int c) const {
    const uint32_t first = (round * kCandidates + c) * blockDim.x + threadIdx.x - lane_id();
    return first * shape_.splits.count.value + split_ * kWarpSize + lane_id();
  }

  // It has no beams if it is masked, or if a lower beam lists it.
  __device__ __forceinline__ Entry entry(uint32_t index, uint32_t fetched,
                                         const AttentionHead& at) const {
    if (index < prompt_end_) return {index, kPrompt, fetched ? ~0u : 0, int32_t(index)};
    const int32_t t = (index - prompt_end_) >> shape_.beams_log2;
    if (__all_sync(kAllLanes, t >= at.length)) return {};
    const bool fresh = p_.appends && t == at.length - 1, exists = has_beam_ && t < at.length;
    const uint32_t slot =
        fresh ? tile_.first_beam + beam_ : smaller<uint32_t>(fetched, p_.beams - 1);
    const uint32_t row = uint32_t(t) * p_.beams + slot;
    const uint32_t alike = __match_any_sync(kAllLanes, exists ? row : ~0u);
    return {fresh ? slot * p_.heads * p_.given_rows() : row, fresh ? kFresh : kCache,
            exists && count_lower_lanes(alike) == 0 ? alike >> (lane_id() - beam_) : 0,
            p_.prompt + t};
  }

  const Attention& p_;
  const AttentionShape& shape_;
  const QueryTile& tile_;
  const uint32_t split_, prompt_end_;
  const int beam_;
  const bool has_beam_;
  const uint8_t* mask_;
  const int32_t* slots_;
  uint32_t fetched_[kCandidates];
};

}  // namespace jaxops::cuda
