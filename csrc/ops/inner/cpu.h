// The jobs that touch every entry of a matrix, for rows first..end - 1.
#pragma once

#include "cpu/isa.h"
#include "ops/inner/jobs.h"

namespace gradvar {

GRADVAR_PER_ISA(template <class T>
                void add_gram_rows(const inner::AddGram& job, i64 first, i64 end))
GRADVAR_PER_ISA(template <class T>
                void gather_rows(const inner::GatherFactor& job, i64 first, i64 end))
GRADVAR_PER_ISA(template <class T>
                void lookup_pair_rows(const inner::LookupPairs& job, i64 first, i64 end))
GRADVAR_PER_ISA(template <class T>
                void add_block_rows(const inner::AddBlocks& job, i64 first, i64 end))

}  // namespace gradvar
