// Binds every op to XLA for one back end. A back end names its execution context, its handlers'
// traits, and how it prepares results and runs a problem.
#pragma once

#include <pybind11/pybind11.h>

#include <new>
#include <stdexcept>

#include "ffi/ops.h"

namespace jaxops::ffi {

template <class Backend, size_t kIndex>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  using namespace xla::ffi;
  const auto body = [](auto context, RemainingArgs operands, RemainingRets results,
                       Dictionary attributes) -> Error {
    const auto& op = std::get<kIndex>(kOps);
    const auto failure = [&](ErrorCode code, const char* cause) {
      return Error(code, std::string(op.target) + ": " + cause);
    };
    try {
      const Call call(operands, results, attributes);
      Backend::prepare(results);
      Backend::run(op.parse(call), call.workspace(op.result_count), context);
      return Error::Success();
    } catch (const std::invalid_argument& error) {
      return failure(ErrorCode::kInvalidArgument, error.what());
    } catch (const std::bad_alloc&) {
      return failure(ErrorCode::kResourceExhausted, "out of host memory");
    } catch (const std::exception& error) {
      return failure(ErrorCode::kInternal, error.what());
    }
  };
  static const auto* handler = Ffi::Bind()
                                   .Ctx<typename Backend::Context>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To(body, Backend::kTraits)
                                   .release();
  return handler->Call(frame);
}

// Target names and their handlers, as jax.ffi.register_ffi_target takes them.
template <class Backend>
pybind11::dict handlers() {
  pybind11::dict capsules;
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    ((capsules[std::get<kIndex>(kOps).target] =
          pybind11::capsule(reinterpret_cast<void*>(handle<Backend, kIndex>))),
     ...);
  }(std::make_index_sequence<std::tuple_size_v<decltype(kOps)>>());
  return capsules;
}

}  // namespace jaxops::ffi
