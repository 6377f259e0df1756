#include "cpu/simd.h"

#include <atomic>
#include <stdexcept>

namespace jaxops::cpu {

extern const SimdKernels kernels_baseline, kernels_avx2, kernels_avx512;

namespace {

struct InstructionSet {
  const char* name;
  const SimdKernels* kernels;
};

std::vector<InstructionSet> detect() {
#ifdef __x86_64__
  std::vector<InstructionSet> sets{{"sse2", &kernels_baseline}};
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("f16c")) {
    return sets;
  }
  sets.push_back({"avx2", &kernels_avx2});
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", &kernels_avx512});
  }
  return sets;
#else
  return {{"neon", &kernels_baseline}};
#endif
}

const std::vector<InstructionSet> available = detect();
std::atomic<const InstructionSet*> chosen = &available.back();

}  // namespace

const SimdKernels& simd_kernels() { return *chosen.load()->kernels; }

std::string instruction_set() { return chosen.load()->name; }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : available) names.push_back(set.name);
  return names;
}

void use_instruction_set(const std::string& name) {
  std::string names;
  for (const InstructionSet& set : available) {
    if (set.name == name) return chosen.store(&set);
    names += std::string(names.empty() ? "" : ", ") + set.name;
  }
  throw std::invalid_argument("JAXOPS_CPU_ISA must be one of " + names + " here, got " + name);
}

}  // namespace jaxops::cpu
