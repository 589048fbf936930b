// The two devices' ways to run a sketch's job. T is the type of the transforms.
#pragma once

#include "ops/sketch/params.h"
#include "runtime/call.h"

namespace gradvar::sketch {

template <class T>
void run_on_cpu(Call& call, const Job& job);
template <class T>
void run_on_gpu(Call& call, const Job& job);

// Positions for each sample, on average.
inline double mean_depth(const Job& job) {
  return job.pieces.per_sample * job.right.positions.length;
}

}  // namespace gradvar::sketch
