#include <pybind11/stl.h>

#include "cpu/pages.h"
#include "cpu/run.h"
#include "cpu/simd.h"
#include "cuda/attention_plan.h"
#include "cuda/expansion_plans.h"
#include "cuda/plans.h"
#include "cuda/softmax_plan.h"
#include "ffi/counts.h"
#include "ffi/handlers.h"

namespace jaxops::ffi {

struct CpuBackend {
  using Context = xla::ffi::ThreadPool;
  static constexpr std::initializer_list<xla::ffi::Traits> kTraits{};

  static void prepare(xla::ffi::RemainingRets results) {
    for (size_t i = 0; i < results.size(); ++i) {
      if (auto result = results.get<xla::ffi::AnyBuffer>(i); result.has_value())
        cpu::prefer_huge_pages((*result)->untyped_data(), (*result)->size_bytes());
    }
  }

  template <class Problem>
  static void run(const Problem& problem, Workspace, xla::ffi::ThreadPool pool) {
    const auto schedule = [&](std::function<void()> task) { pool.Schedule(std::move(task)); };
    cpu::run(problem, cpu::Threads(pool.num_threads(), schedule));
  }
};

PYBIND11_MODULE(_cpu, module) {
  module.def("handlers", handlers<CpuBackend>);
  module.def("instruction_sets", cpu::instruction_sets);
  module.def("instruction_set", cpu::instruction_set);
  module.def("use_instruction_set", cpu::use_instruction_set);
  module.def("total_counts", total_counts);
  module.attr("JAXLIB_VERSION") = JAXOPS_JAXLIB_VERSION;

  // What the CUDA kernels take.
  module.def("attention_has_kernel", cuda::attention_has_kernel);
  module.attr("MAX_FILLED_MULTIPROCESSORS") = cuda::kMaxFilledMultiprocessors;
  module.attr("MAX_REORDERED_BEAMS") = cuda::kMaxReorderedBeams;

  // Bytes of CUDA workspace for one item.
  module.def("top_k_workspace", cuda::top_k_workspace);
  module.def("beam_step_workspace", cuda::beam_step_workspace);
  module.def("constrained_step_workspace", cuda::constrained_step_workspace);
  module.def("attention_workspace", [](int64_t heads, int64_t beams, int64_t group, int64_t size,
                                       int64_t positions, int bytes) {
    return cuda::AttentionPlan(heads, beams, group, size, positions, bytes).workspace_bytes();
  });
  module.def("softmax_workspace", cuda::softmax_workspace);
  module.def("sum_tiles_workspace", cuda::sum_tiles_workspace);
  module.def("sequence_workspace", [](int64_t count, int64_t summed_rows, int64_t row_bytes) {
    return cuda::SequencePlan{count, summed_rows, row_bytes}.item_bytes();
  });
  module.def("beam_advance_workspace", cuda::beam_advance_workspace);
  module.def("scatter_add_workspace",
             [](int64_t outer, int64_t n, int64_t m, int64_t row, int bytes) {
               return cuda::ScatterPlan(outer, n, m, row, bytes).item_bytes();
             });
}

}  // namespace jaxops::ffi
