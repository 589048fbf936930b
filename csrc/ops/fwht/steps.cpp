#include "ops/fwht/steps.h"

namespace gradvar::fwht {

void transform(Call& call, const Dense& job) {
  if (job.groups == 0 || (job.levels == 0 && job.from == job.to && job.scale == 1)) return;
  const auto on_device = call.on_gpu() ? transform_on_gpu : transform_on_cpu;
  if (item_bytes(job.dtype) > 2 || (call.on_gpu() && gpu_passes(job) == 1)) {
    return on_device(call, job, nullptr);
  }
  // Slabs bound the float32 copy, and on the CPU keep it in cache.
  const Call::Scope scope(call);
  const i64 size = job.width << job.levels;
  const i64 elements = call.on_gpu() ? 1 << 25 : i64{call.team(job.groups).threads} << 18;
  const i64 slab = lesser(job.groups, ceil_div(elements, size));
  float* wide = call.reserve<float>(slab * size);
  for (i64 first = 0; call.ready() && first < job.groups; first += slab) {
    on_device(call, groups_of(job, first, slab), wide);
  }
}

template <class T>
void transform_rows(Call& call, T* data, i64 rows, int bits) {
  transform(call, {data, data, kDtype<T>, rows, bits, 1, 1});
}

template void transform_rows(Call&, float*, i64, int);
template void transform_rows(Call&, double*, i64, int);

}  // namespace gradvar::fwht
