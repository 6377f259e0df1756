// Every problem that the back ends solve.
#pragma once

#include "core/attention.h"
#include "core/beam_advance.h"
#include "core/beam_decode.h"
#include "core/beam_step.h"
#include "core/constrained_step.h"
#include "core/expand.h"
#include "core/gather.h"
#include "core/gelu.h"
#include "core/reorder.h"
#include "core/sequence_expand.h"
#include "core/softmax.h"
#include "core/top_k.h"
