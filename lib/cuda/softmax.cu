// Chooses a softmax kernel and its launch shape from the row length (see cuda/softmax_plan.h).
#include "cuda/cluster.cuh"
#include "cuda/launch.h"
#include "cuda/softmax_held.cuh"
#include "cuda/softmax_packed.cuh"
#include "cuda/softmax_plan.h"
#include "cuda/softmax_quick.cuh"
#include "cuda/softmax_rows.cuh"
#include "cuda/softmax_tiny.cuh"

namespace jaxops::cuda {
namespace {

using Kernel = void (*)(Softmax, TeamShape);

// Threads take more elements each only once there are enough threads to fill the GPU.
int64_t share_of(int64_t total, int64_t least, int64_t most) {
  return std::clamp(total / few_elements(), least, most);
}

struct Split {
  int64_t part_size, parts;
  int cluster;
};

// Splits `size` vectors of a row, each `unit_bytes` of shared memory. Parts are small enough that
// several blocks on a multiprocessor overlap their loads, arithmetic and stores, and enough to give
// each multiprocessor one.
Split split_rows(Kernel kernel, const Softmax& p, int64_t size, int64_t unit_bytes) {
  const int64_t part_bytes = 32 * 1024, bytes = size * unit_bytes;
  const int64_t filling = std::min(multiprocessors() / p.outer, bytes / 8192);
  int64_t parts = std::clamp<int64_t>(std::max(ceil_div(bytes, part_bytes), filling), 1,
                                      softmax_max_parts(p.n, p.inner.value, byte_width(p.type)));
  const int64_t cluster = std::min<int64_t>(parts, kMaxCluster);
  const bool clustered =
      parts > 1 && clusters_at_once(kernel, cluster, kMaxRowThreads,
                                    round_up(ceil_div(size, cluster), kMaxRowThreads) * unit_bytes);
  if (clustered) parts = cluster;
  const int64_t part_size = ceil_div(size, parts);
  parts = ceil_div(size, part_size);
  return {part_size, parts, clustered ? static_cast<int>(parts) : 1};
}

cudaError_t run_parts(Kernel kernel, Grid grid, const Softmax& p, TeamShape shape,
                      cudaStream_t stream) {
  shape.groups = Divisor<uint32_t>(grid.blocks);
  grid.blocks *= shape.parts.value;
  if (grid.cluster > 1) {
    shape.exchange = Exchange::kCluster;
  } else if (shape.parts.value > 1) {
    shape.stored_parts = shape.read_parts = shape.parts.value;
    shape.exchange = Exchange::kWriteParts;
    JAXOPS_TRY(run(kernel, grid, stream, p, shape));
    // If every block merged very many parts, the time would grow as their square.
    if (shape.stored_parts > 4 << shape.lanes_log2) {
      const TeamShape merging{.lanes_log2 = shape.columns_log2 + shape.lanes_log2,
                              .exchange = Exchange::kMergeParts,
                              .partials = shape.partials,
                              .stored_parts = shape.stored_parts,
                              .read_parts = shape.stored_parts,
                              .groups = Divisor<uint32_t>(p.rows())};
      JAXOPS_TRY(run(kernel, {p.rows(), grid.threads}, stream, p, merging));
      shape.read_parts = 1;
    }
    shape.exchange = Exchange::kReadParts;
  }
  return run(kernel, grid, stream, p, shape);
}

cudaError_t launch_rows(Kernel kernel, const Softmax& p, void* partials, cudaStream_t stream) {
  const int64_t per_vector = kVectorBytes / byte_width(p.type);
  const int64_t vectors =
      p.n % per_vector ? (p.n + 2 * per_vector - 2) / per_vector : p.n / per_vector;
  const int vector_bytes = softmax_row_bytes(p.y, p.where.data);
  const auto [part_size, parts, cluster] = split_rows(kernel, p, vectors, vector_bytes);
  const int64_t per_thread = share_of(
      2 * p.outer * vectors, 2, (byte_width(p.type) == 2 || parts > 1 ? 8 : 4) / (p.y ? 2 : 1));
  const int lanes_log2 = std::min<int>(std::max(floor_pow2_log2(part_size * 4 / 3 / per_thread),
                                                std::min(floor_pow2_log2(part_size / 2), 2)),
                                       ceil_log2(kMaxRowThreads));
  const int lanes = 1 << lanes_log2, threads = lanes > kWarpSize ? lanes : 128;
  const Grid grid{ceil_div(p.outer, threads / lanes), threads,
                  ceil_div(part_size, lanes) * threads * vector_bytes, cluster};
  const TeamShape shape{.lanes_log2 = lanes_log2,
                        .parts = Divisor<uint32_t>(parts),
                        .part_size = static_cast<uint32_t>(part_size),
                        .partials = partials};
  return run_parts(kernel, grid, p, shape, stream);
}

cudaError_t launch_packed(Kernel kernel, const Softmax& p, cudaStream_t stream) {
  const int bytes =
      byte_width(p.type) * (p.y ? 2 : 1) + (p.type == p.out_type ? 0 : byte_width(p.out_type));
  // A thread can get nearly twice its share.
  const int64_t fitting = kPortableSharedBytes / (2 * kPackedThreads * bytes);
  const int64_t share =
      share_of(p.outer * p.n, 4, std::min<int64_t>(byte_width(p.type) == 2 ? 32 : 16, fitting));
  // At least 8 rows in a block, so that its first is aligned.
  const int lanes_log2 = std::min(floor_pow2_log2(p.n / share), 5),
            rows = kPackedThreads >> lanes_log2;
  const TeamShape shape{.lanes_log2 = lanes_log2, .part_size = static_cast<uint32_t>(p.n)};
  return run(kernel, {ceil_div(p.outer, rows), kPackedThreads, rows * p.n * bytes}, stream, p,
             shape);
}

// Rows side by side in a block, when a thread takes `share` of at most `most` elements. Fewer leave
// more lanes. That is worth their shorter reads for a small array, and where it lets a cluster hold
// a row.
int held_columns(const Softmax& p, int64_t share, int most) {
  const auto part_size = [&](int columns) { return most * kHeldThreads / columns; };
  if (share == kFewHeld) return 8;
  if (p.n <= kMaxCluster * part_size(16)) return 16;
  if (p.n <= kMaxCluster * part_size(8) && byte_width(p.type) > 2) return 8;
  return share == most && part_size(kMaxColumns) >= kSoftmaxMinPartElements ? kMaxColumns : 16;
}

template <class T, bool kLinear>
cudaError_t launch_held(const Softmax& p, void* partials, cudaStream_t stream) {
  using enum Sharing;
  const bool countable = p.rows() <= INT32_MAX;
  if (countable && p.n <= held_capacity<T, kLinear>(kThread)) {
    const TeamShape shape{.part_size = static_cast<uint32_t>(p.n)};
    return run(softmax_held<T, kLinear, kThread>, Grid::covering(p.rows(), 128), stream, p, shape);
  }
  constexpr int kMost = held_capacity<T, kLinear>(kBlocks);
  const int64_t share = share_of(4 * p.rows() * p.n, kFewHeld, kMost);
  const int threads_log2 = ceil_log2(kHeldThreads);
  const int columns_log2 =
      ceil_log2(std::min<int64_t>(p.inner.value, held_columns(p, share, kMost)));
  const int lanes_log2 = std::min(ceil_log2(ceil_div(p.n, share)), threads_log2 - columns_log2);
  const int64_t parts = ceil_div(p.n, kMost << lanes_log2), part_size = ceil_div(p.n, parts);
  const Kernel kernel = countable && p.n <= kFewHeld << lanes_log2
                            ? softmax_held<T, kLinear, kBlock>
                            : softmax_held<T, kLinear, kBlocks>;
  const int team = 1 << (columns_log2 + lanes_log2), threads = team > kWarpSize ? team : 128;
  const bool clustered = parts > 1 && clusters_at_once(kernel, parts, threads, 0);
  const Grid grid{ceil_div(p.rows(), threads >> lanes_log2), threads, 0,
                  clustered ? static_cast<int>(parts) : 1};
  const TeamShape shape{.columns_log2 = columns_log2,
                        .lanes_log2 = lanes_log2,
                        .parts = Divisor<uint32_t>(parts),
                        .part_size = static_cast<uint32_t>(part_size),
                        .partials = partials};
  return run_parts(kernel, grid, p, shape, stream);
}

template <class T, TinyPass kPass, int kRow = 1>
cudaError_t launch_tiny(const Softmax& p, cudaStream_t stream) {
  const int64_t row = p.n % Vector<T>::kSize ? p.n : Vector<T>::kSize;
  if constexpr (kRow < kMaxTinyRow<kPass>) {
    if (row > kRow) return launch_tiny<T, kPass, kRow + 1>(p, stream);
  }
  const int64_t blocks =
      ceil_div(p.outer * p.n, kTinyThreads * kTinyGroups<T, kRow> * kTinyGroup<T, kRow>);
  return run(softmax_tiny<T, kPass, kRow>, {blocks, kTinyThreads}, stream, p, p.n / kRow);
}

// What the kernels with the least set-up can take.
bool has_simple_rows(const Softmax& p) {
  return !p.where.data && p.length.axes <= 1 && p.temperature.is_same_for_all_rows() &&
         p.type == p.out_type;
}

template <class T>
bool is_tiny(const Softmax& p) {
  if (!has_simple_rows(p) || (p.n % Vector<T>::kSize != 0 && p.outer < 4096)) return false;
  if (p.y || p.length.data) return p.n <= kMaxTinyRow<TinyPass::kLinear> && p.outer >= 16384;
  const bool suits_lanes = p.n == ceil_pow2(p.n) && p.n <= kWarpSize * Vector<T>::kSize;
  // Five or seven vectors of float32 for a thread strain the L1 cache.
  return suits_lanes ||
         (p.n <= kMaxTinyRow<TinyPass::kPlain> && (sizeof(T) == 2 || p.n < 5 || p.n % 2 == 0));
}

// The few rows that end in part of a vector take a second launch.
template <class T, bool kLinear>
cudaError_t launch_tiny_and_rest(const Softmax& p, int64_t rest_rows, cudaStream_t stream) {
  Softmax whole = p, rest = p;
  whole.outer -= rest.outer = rest_rows;
  rest.x = static_cast<const T*>(p.x) + whole.outer * p.n;
  rest.out = static_cast<T*>(p.out) + whole.outer * p.n;
  if (kLinear) rest.y = static_cast<const T*>(p.y) + whole.outer * p.n;
  if (p.length.data) rest.length.data = p.length.row<int32_t>(whole.outer);
  const auto launch = kLinear         ? launch_tiny<T, TinyPass::kLinear>
                      : p.length.data ? launch_tiny<T, TinyPass::kMasked>
                                      : launch_tiny<T, TinyPass::kPlain>;
  JAXOPS_TRY(launch(whole, stream));
  return launch_held<T, kLinear>(rest, nullptr, stream);
}

template <class T, bool kLinear>
cudaError_t launch_typed(const Softmax& p, void* partials, cudaStream_t stream) {
  if (p.inner.value > 1) return launch_held<T, kLinear>(p, partials, stream);
  const int64_t size = p.outer * p.n;
  if constexpr (sizeof(T) < 8) {
    const int64_t rest_rows = p.n % Vector<T>::kSize ? p.outer % Vector<T>::kSize : 0;
    if (is_tiny<T>(p) && (rest_rows == 0 || size > 8 * few_elements()))
      return launch_tiny_and_rest<T, kLinear>(p, rest_rows, stream);
    if (has_simple_rows(p)) {
      if (const auto launched = try_quick<T, kLinear>(p, stream)) return *launched;
    }
  }
  const bool small = size <= 2 * few_elements() && p.n <= kFewHeld * kHeldThreads;
  // Threads that take a row each make a warp's loads as far apart as the row is long.
  if (small || (p.n < 8 && p.n * sizeof(T) <= 20))
    return launch_held<T, kLinear>(p, partials, stream);
  // Short unaligned rows would spend most of their vectors on edges.
  if (p.n % Vector<T>::kSize != 0 &&
      p.n <= (sizeof(T) == 2 ? 256 : 2560 / sizeof(T) / (1 + kLinear))) {
    return launch_packed(softmax_packed<T, kLinear>, p, stream);
  }
  return launch_rows(softmax_rows<T, kLinear>, p, partials, stream);
}

}  // namespace

cudaError_t launch(const Softmax& p, Workspace workspace, cudaStream_t stream) {
  if (p.rows() * p.n == 0) return cudaSuccess;
  if (workspace.bytes < p.outer * softmax_workspace(p.n, p.inner.value, byte_width(p.type))) {
    return cudaErrorInvalidValue;
  }
  return visit_float(p.type, [&]<class T>(T) {
    return (p.y ? launch_typed<T, true> : launch_typed<T, false>)(p, workspace.data, stream);
  });
}

}  // namespace jaxops::cuda
