#include "cuda/launch.h"
#include "ffi/handlers.h"

namespace jaxops::ffi {

struct CudaBackend {
  using Context = xla::ffi::PlatformStream<cudaStream_t>;
  static constexpr std::initializer_list<xla::ffi::Traits> kTraits{
      xla::ffi::Traits::kCmdBufferCompatible};

  static void prepare(xla::ffi::RemainingRets) {}

  template <class Problem>
  static void run(const Problem& problem, Workspace workspace, cudaStream_t stream) {
    const cudaError_t error = cuda::launch(problem, workspace, stream);
    if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
  }
};

PYBIND11_MODULE(_cuda, module) {
  module.def("handlers", handlers<CudaBackend>);
  module.def("act_as_sm86", [](bool on) { cuda::acts_as_sm86 = on; });
  module.attr("ARCHITECTURES") = JAXOPS_CUDA_ARCHITECTURES;
  module.attr("RUNTIME_VERSION") = CUDART_VERSION;
}

}  // namespace jaxops::ffi
