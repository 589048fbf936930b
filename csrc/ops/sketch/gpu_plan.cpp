// How a sketch's job is cut into blocks.
#include <algorithm>

#include "ops/sketch/steps.h"
#include "primitives/product/steps.h"

namespace gradvar::sketch {

template <class T>
void run_on_gpu(Call& call, const Job& job) {
  const Call::Scope scope(call);
  constexpr int kLanes = Shared<T>::kLanes;
  const bool has_entries = job.source == Source::kEntries;
  const i64 steps =
      has_entries ? runs_of(job, kSharedBits).count : static_cast<i64>(mean_depth(job) / kLanes);
  const i64 wholes =
      ceil_div(job.samples, has_entries ? kLanes : 1) * ceil_div(job.size, kBlockDraws);
  // Its registers let one block fit a multiprocessor. Two rounds of them even out ragged samples.
  const i64 parts = std::max(1LL, std::min(2 * call.multiprocessors() / wholes, steps / 2));
  const i64 outputs = job.samples * job.size;
  float* partial = parts > 1 ? call.reserve<float>(parts * outputs) : nullptr;
  const std::string name = has_entries ? "sketch_entries" : "sketch_factors";
  call.launch({"ops/sketch/cuda.cuh", name + (sizeof(T) == 4 ? "_f32" : "_f64"), kThreads,
               sizeof(Shared<T>)},
              wholes * parts, Parameters{job, parts, partial});
  if (parts > 1) product::sum_rows(call, partial, parts, outputs, 1, job.sketches, true);
}

template void run_on_gpu<float>(Call&, const Job&);
template void run_on_gpu<double>(Call&, const Job&);

}  // namespace gradvar::sketch
