// What lib/cpu offers: one function for each problem. They may throw std::bad_alloc.
#pragma once

#include "core/problems.h"
#include "cpu/threads.h"

namespace jaxops::cpu {

void run(const TopK& problem, const Threads& threads);
void run(const BeamStep& problem, const Threads& threads);
void run(const ConstrainedStep& problem, const Threads& threads);
void run(const BeamAdvance& problem, const Threads& threads);
void run(const BeamDecode& problem, const Threads& threads);
void run(const Attention& problem, const Threads& threads);
void run(const Reorder& problem, const Threads& threads);
void run(const Gather& problem, const Threads& threads);
void run(const ScatterAdd& problem, const Threads& threads);
void run(const Softmax& problem, const Threads& threads);
void run(const Gelu& problem, const Threads& threads);
void run(const Expand& problem, const Threads& threads);
void run(const SumTiles& problem, const Threads& threads);
void run(const SequenceExpand& problem, const Threads& threads);
void run(const SumRepeats& problem, const Threads& threads);
void run(const RunningTotal& problem, const Threads& threads);

}  // namespace jaxops::cpu
