// What the jobs of this operation share.
#pragma once

#include "primitives/product/params.h"
#include "primitives/reduce/params.h"

namespace gradvar::per_sample {

using reduce::Scale;

struct PerSampleJob {
  static constexpr const char* kSource = "ops/per_sample/cuda.cuh";
  static constexpr int kTotals = 1;
};

// Multiplies formed gradients by their scale. An item is [output][entry of the band].
struct ApplyScale : PerSampleJob {
  static constexpr const char* kKernel = "per_sample_apply_scale";
  void* data;
  Dtype dtype;
  i64 width;
  Scale scale;
  Condition condition;
};

GRADVAR_INLINE void apply(const ApplyScale& job, i64 item) {
  if (!holds(job.condition)) return;
  write_as(job.data, item, job.dtype,
           scale_at(job.scale, item % job.width) * read_at(job.data, item, job.dtype));
}

}  // namespace gradvar::per_sample
