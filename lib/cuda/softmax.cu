// Chooses a softmax kernel and its launch shape from the row length (see cuda/softmax_plan.h).
#include "cuda/launch.h"
#include "cuda/softmax_plan.h"
#include "cuda/softmax_rows.cuh"
#include "cuda/softmax_strided.cuh"
#include "cuda/softmax_tiny.cuh"

namespace jaxops::cuda {
namespace {

using Kernel = void (*)(Softmax, TeamShape);

int floor_pow2_log2(int64_t n) { return ceil_log2(std::max<int64_t>(n, 1) + 1) - 1; }

// Whether the code that this GPU runs was compiled with clusters.
bool has_clusters(Kernel kernel) {
  cudaFuncAttributes attributes{};
  cudaFuncGetAttributes(&attributes, kernel);
  return attributes.ptxVersion >= 90 && !acts_as_sm86;
}

struct Split {
  int64_t part_size, parts;
  int cluster;
};

// Splits `size` units of a row, each `unit_bytes` of shared memory, that `blocks` blocks would
// otherwise take whole. Parts are small enough that several blocks on a multiprocessor overlap
// their loads, arithmetic and stores, and enough to give each multiprocessor one.
Split split_rows(Kernel kernel, const Softmax& p, int64_t blocks, int64_t size,
                 int64_t unit_bytes) {
  const int64_t part_bytes = (p.inner.value > 1 ? 64 : 40) * 1024, bytes = size * unit_bytes;
  const int64_t filling = std::min(multiprocessors() / blocks, bytes / 8192);
  int64_t parts = std::clamp<int64_t>(std::max(ceil_div(bytes, part_bytes), filling), 1,
                                      softmax_max_parts(p.n, p.inner.value, byte_width(p.type)));
  const bool clustered =
      parts > 1 && ceil_div(size, kMaxCluster) * unit_bytes <= max_dynamic_shared_bytes() / 2 &&
      has_clusters(kernel);
  if (clustered) parts = std::min<int64_t>(parts, kMaxCluster);
  const int64_t part_size = ceil_div(size, parts);
  parts = ceil_div(size, part_size);
  return {part_size, parts, clustered ? static_cast<int>(parts) : 1};
}

cudaError_t run_parts(Kernel kernel, Grid grid, const Softmax& p, TeamShape shape,
                      cudaStream_t stream) {
  grid.blocks *= shape.parts.value;
  if (grid.cluster > 1) {
    shape.exchange = Exchange::kCluster;
  } else if (shape.parts.value > 1) {
    shape.exchange = Exchange::kWriteParts;
    JAXOPS_TRY(run(kernel, grid, stream, p, shape));
    shape.exchange = Exchange::kReadParts;
  }
  return run(kernel, grid, stream, p, shape);
}

cudaError_t launch_rows(Kernel kernel, const Softmax& p, void* partials, cudaStream_t stream) {
  const int64_t per_vector = kVectorBytes / byte_width(p.type);
  const int64_t vectors =
      p.n % per_vector ? (p.n + 2 * per_vector - 2) / per_vector : p.n / per_vector;
  const int vector_bytes = softmax_row_bytes(p.y, p.where.data);
  const auto [part_size, parts, cluster] = split_rows(kernel, p, p.outer, vectors, vector_bytes);
  const bool few = p.outer * parts <= 2 * multiprocessors();
  const int64_t per_thread =
      few ? 4 : (byte_width(p.type) == 2 || parts > 1 ? 8 : 4) / (p.y ? 2 : 1);
  const int lanes_log2 = std::min<int>(std::max(floor_pow2_log2(part_size * 4 / 3 / per_thread),
                                                std::min(floor_pow2_log2(part_size / 2), 2)),
                                       9);
  const int lanes = 1 << lanes_log2, threads = lanes > kWarpSize ? lanes : 128;
  const Grid grid{ceil_div(p.outer, threads / lanes), threads,
                  ceil_div(part_size, lanes) * threads * vector_bytes, cluster};
  const TeamShape shape{0,
                        lanes_log2,
                        Divisor<uint32_t>(parts),
                        static_cast<uint32_t>(part_size),
                        Exchange::kNone,
                        partials};
  return run_parts(kernel, grid, p, shape, stream);
}

cudaError_t launch_packed(Kernel kernel, const Softmax& p, cudaStream_t stream) {
  constexpr int kThreads = kStridedThreads;
  // At least 8 rows in a block, so that its first is aligned.
  const int lanes_log2 = std::min(floor_pow2_log2(p.n / (byte_width(p.type) == 2 ? 32 : 16)), 4),
            rows = kThreads >> lanes_log2;
  const int bytes =
      byte_width(p.type) * (p.y ? 2 : 1) + (p.type == p.out_type ? 0 : byte_width(p.out_type));
  const TeamShape shape{
      0, lanes_log2, Divisor<uint32_t>(1), static_cast<uint32_t>(p.n), Exchange::kNone, nullptr};
  return run(kernel, {ceil_div(p.outer, rows), kThreads, rows * p.n * bytes}, stream, p, shape);
}

cudaError_t launch_columns(Kernel kernel, const Softmax& p, void* partials, cudaStream_t stream) {
  const int bytes = byte_width(p.type) * (p.y ? 2 : 1);
  const int columns_log2 = std::min(ceil_log2(p.inner.value), 5);
  const auto [part_size, parts, cluster] =
      split_rows(kernel, p, ceil_div(p.rows(), 1 << columns_log2), p.n, bytes << columns_log2);
  const int lanes_log2 =
      std::min<int>(floor_pow2_log2(part_size / 8), ceil_log2(kStridedThreads) - columns_log2);
  const int team = 1 << (columns_log2 + lanes_log2),
            threads = team > kWarpSize || parts > 1 ? team : 128;
  const Grid grid{ceil_div(p.rows(), threads >> lanes_log2), threads,
                  ceil_div(part_size, 1 << lanes_log2) * threads * bytes, cluster};
  const TeamShape shape{
      columns_log2,    lanes_log2, Divisor<uint32_t>(parts), static_cast<uint32_t>(part_size),
      Exchange::kNone, partials};
  return run_parts(kernel, grid, p, shape, stream);
}

template <class T, int kRow = 1>
cudaError_t launch_tiny(const Softmax& p, cudaStream_t stream) {
  const int64_t row = p.n % Vector<T>::kSize ? p.n : Vector<T>::kSize;
  if constexpr (kRow < kMaxTinyRow) {
    if (row > kRow) return launch_tiny<T, kRow + 1>(p, stream);
  }
  const int64_t blocks =
      ceil_div(p.outer * p.n, kTinyThreads * kTinyGroups<T, kRow> * kTinyGroup<T, kRow>);
  return run(softmax_tiny<T, kRow>, {blocks, kTinyThreads}, stream, p, p.n / kRow);
}

template <class T>
bool is_tiny(const Softmax& p) {
  const bool plain = !p.length.data && !p.where.data && p.temperature.is_same_for_all_rows();
  const bool suits_lanes = p.n == ceil_pow2(p.n) && p.n <= kWarpSize * Vector<T>::kSize;
  // Five or seven vectors of float32 for a thread strain the L1 cache.
  const bool suits_threads = p.n <= kMaxTinyRow && (sizeof(T) == 2 || p.n < 5 || p.n % 2 == 0);
  return plain && p.type == p.out_type && (suits_threads || suits_lanes) &&
         (p.n % Vector<T>::kSize == 0 || p.outer >= 4096);
}

template <class T, bool kLinear>
cudaError_t launch_typed(const Softmax& p, void* partials, cudaStream_t stream) {
  if (p.inner.value > 1)
    return launch_columns(softmax_strided<T, kLinear, false>, p, partials, stream);
  if constexpr (!kLinear && sizeof(T) < 8) {
    if (is_tiny<T>(p)) {
      // The few rows that end in part of a vector are left for the general kernel.
      Softmax whole = p, rest = p;
      rest.outer = p.n % Vector<T>::kSize ? p.outer % Vector<T>::kSize : 0;
      whole.outer -= rest.outer;
      rest.x = static_cast<const T*>(p.x) + whole.outer * p.n;
      rest.out = static_cast<T*>(p.out) + whole.outer * p.n;
      JAXOPS_TRY(launch_tiny<T>(whole, stream));
      return rest.outer == 0 ? cudaSuccess
                             : launch_packed(softmax_strided<T, kLinear, true>, rest, stream);
    }
  }
  // Short unaligned rows would spend most of their vectors on edges.
  if (p.n % Vector<T>::kSize != 0 &&
      p.n <= (sizeof(T) == 2 ? 256 : 2560 / sizeof(T) / (1 + kLinear))) {
    return launch_packed(softmax_strided<T, kLinear, true>, p, stream);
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
