// The steps that gradvar_fwht is made of.
#pragma once

#include "ops/fwht/params.h"
#include "runtime/call.h"

namespace gradvar::fwht {

// Only the 16-bit dtypes reserve workspace.
void transform(Call& call, const Dense& job);

// For other operations: in place and unnormalised, on contiguous rows of 2^bits elements, for bits
// from 0 to 30. T is float or double.
template <class T>
void transform_rows(Call& call, T* data, i64 rows, int bits);

// The two devices' parts of a transform, for a job that is not empty. `wide` has room for the job
// in float32 wherever a 16-bit dtype needs it: on the CPU, and for more than one pass on a GPU.
void transform_on_cpu(Call& call, const Dense& job, float* wide);
void transform_on_gpu(Call& call, const Dense& job, float* wide);
int gpu_passes(const Dense& job);

// The two sides must not overlap.
void copy_elements(Call& call, const Copy& copy);

// `count` of the job's groups, or as many as are left.
inline Dense groups_of(Dense job, i64 first, i64 count) {
  const i64 offset = first * (job.width << job.levels) * item_bytes(job.dtype);
  job.from = static_cast<const char*>(job.from) + offset;
  job.to = static_cast<char*>(job.to) + offset;
  job.groups = lesser(count, job.groups - first);
  return job;
}

}  // namespace gradvar::fwht
