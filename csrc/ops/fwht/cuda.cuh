// The transform's kernels.
#pragma once

#include "cuda/each.cuh"
#include "ops/fwht/jobs.h"

namespace gradvar::fwht {

GRADVAR_FOR_EACH(fwht_level_f32, Level<float>)
GRADVAR_FOR_EACH(fwht_level_f64, Level<double>)

}  // namespace gradvar::fwht
