// The sketch's kernel that is compiled once per instruction set.
#pragma once

#include "cpu/isa.h"
#include "cpu/threads.h"
#include "ops/sketch/params.h"

namespace gradvar {
namespace sketch {

// The part of a term that one pair of transforms covers. Only a product has `rows`. For kEntries a
// position is a run of padded indices, and `columns` says how long it is.
struct Patch {
  Stretch rows, columns;
  i64 group;
};

// A vector's lanes are `spread` positions for each of some samples, which make a team. A task is
// one part of a team's positions, for one patch.
struct CpuPlan {
  Job job;
  const Patch* patches;
  const u64* draws;  // padded to whole vectors
  Runs runs;         // kEntries
  int spread;
  int steps;  // vectors that are transformed before the draws are picked from them
  i64 teams, parts;
  i64 left_stride, right_stride;  // between the steps' tables, in elements
  i64 sums_stride;                // between the samples' sums
  i64* turns;                     // [team]
};

constexpr int kMostSteps = 4;  // so that all their lanes are bits of one word

}  // namespace sketch

GRADVAR_PER_ISA(int sketch_vector_bytes())
// `scratch` holds the left tables, the right ones, and the sums.
GRADVAR_PER_ISA(template <class T> void sketch_task(const sketch::CpuPlan& plan, i64 task,
                                                    const Worker& worker, T* scratch))

}  // namespace gradvar
