// What lib/cpu offers: one function for each problem. They may throw std::bad_alloc.
#pragma once

#include "core/beam_advance.h"
#include "core/beam_decode.h"
#include "core/beam_step.h"
#include "core/expand.h"
#include "core/gather.h"
#include "core/gelu.h"
#include "core/sequence_expand.h"
#include "core/softmax.h"
#include "core/top_k.h"
#include "cpu/threads.h"

namespace jaxops::cpu {

void run(const TopK& problem, const Threads& threads);
void run(const BeamStep& problem, const Threads& threads);
void run(const BeamAdvance& problem, const Threads& threads);
void run(const BeamDecode& problem, const Threads& threads);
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
