// The jobs that touch every entry of a matrix, for rows first..end - 1.
#pragma once

#include "cpu/isa.h"
#include "ops/targets/jobs.h"

namespace gradvar {

GRADVAR_PER_ISA(template <class T> void centre_rows(const targets::Centre& job, i64 first, i64 end))
GRADVAR_PER_ISA(template <class T>
                void fold_pair_rows(const targets::FoldPairs& job, i64 first, i64 end))

}  // namespace gradvar
