cmake_minimum_required(VERSION 3.26)
project(jaxops LANGUAGES CXX)

set(JAXOPS_CUDA AUTO CACHE STRING
  "Build the CUDA kernels: ON, OFF, AUTO to follow nvcc, or PYPI to take nvcc from PyPI")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wall>)
include_directories(lib)

find_package(Python 3.15 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# jaxlib carries XLA's FFI headers, and pythran carries xsimd's.
function(find_python_package name)
  if(NOT ${name}_ROOT)
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c
        "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
      OUTPUT_VARIABLE root OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
    set(${name}_ROOT "${root}" PARENT_SCOPE)
  endif()
endfunction()
find_python_package(jaxlib)
find_python_package(pythran)
file(STRINGS "${jaxlib_ROOT}/version.py" jaxlib_version REGEX "^_version = ")
string(REGEX MATCH "[0-9.]+" jaxlib_version "${jaxlib_version}")

add_library(ffi OBJECT
  lib/ffi/activations.cc
  lib/ffi/call.cc
  lib/ffi/movement.cc
  lib/ffi/selection.cc
  lib/ffi/state.cc)
target_include_directories(ffi SYSTEM PUBLIC "${jaxlib_ROOT}/include")

pybind11_add_module(_cpu NO_EXTRAS
  lib/ffi/cpu_module.cc
  lib/cpu/attention.cc
  lib/cpu/beam_advance.cc
  lib/cpu/beam_decode.cc
  lib/cpu/expand.cc
  lib/cpu/gather.cc
  lib/cpu/gelu.cc
  lib/cpu/reorder.cc
  lib/cpu/scatter_add.cc
  lib/cpu/select.cc
  lib/cpu/sequence_expand.cc
  lib/cpu/simd.cc
  lib/cpu/softmax.cc
  lib/cpu/sum_tiles.cc
  lib/cpu/threads.cc)
target_compile_definitions(_cpu PRIVATE JAXOPS_JAXLIB_VERSION="${jaxlib_version}")
target_link_libraries(_cpu PRIVATE ffi)
install(TARGETS _cpu DESTINATION jaxops)

function(add_instruction_set name)
  add_library(simd_${name} OBJECT lib/cpu/simd_kernels.cc)
  target_include_directories(simd_${name} SYSTEM PRIVATE "${pythran_ROOT}")
  target_compile_definitions(simd_${name} PRIVATE JAXOPS_KERNEL_TABLE=kernels_${name})
  # Loops with conditional arithmetic vectorise only if it cannot trap.
  target_compile_options(simd_${name} PRIVATE -fno-trapping-math ${ARGN})
  # GCC needs telling to interleave independent chains, and warns about its own AVX-512 headers.
  set(for_gcc -fschedule-insns -fsched-pressure -Wno-uninitialized -Wno-maybe-uninitialized)
  target_compile_options(simd_${name} PRIVATE "$<$<CXX_COMPILER_ID:GNU>:${for_gcc}>")
  target_link_libraries(_cpu PRIVATE simd_${name})
endfunction()
add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512cd -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c)
endif()

if(JAXOPS_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  set(JAXOPS_CUDA "${CMAKE_CUDA_COMPILER}")
elseif(JAXOPS_CUDA STREQUAL "PYPI")
  find_python_package(nvidia.cu13)
  set(CMAKE_CUDA_COMPILER "${nvidia.cu13_ROOT}/bin/nvcc")
  # This nvcc looks for its libraries in lib64.
  string(APPEND CMAKE_CUDA_FLAGS " -L${nvidia.cu13_ROOT}/lib")
endif()
if(JAXOPS_CUDA)
  # sm_80 code runs on every 8.x GPU, and GPUs after sm_90 compile its PTX.
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  endif()
  enable_language(CUDA)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  # A static runtime lets the module load on a machine with no driver.
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  pybind11_add_module(_cuda NO_EXTRAS
    lib/ffi/cuda_module.cc
    lib/cuda/attention.cu
    lib/cuda/beam_advance.cu
    lib/cuda/beam_decode.cu
    lib/cuda/beam_step.cu
    lib/cuda/constrained_step.cu
    lib/cuda/expand.cu
    lib/cuda/gather.cu
    lib/cuda/gelu.cu
    lib/cuda/reorder.cu
    lib/cuda/running_total.cu
    lib/cuda/scatter_add.cu
    lib/cuda/sequence_expand.cu
    lib/cuda/softmax.cu
    lib/cuda/sum_repeats.cu
    lib/cuda/sum_tiles.cu
    lib/cuda/top_k.cu
    lib/cuda/top_k_radix.cu)
  list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
  target_compile_definitions(_cuda PRIVATE JAXOPS_CUDA_ARCHITECTURES="${architectures}")
  target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(_cuda PRIVATE ffi)
  install(TARGETS _cuda DESTINATION jaxops)
endif()
