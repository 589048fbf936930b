// What the binding needs for `g[index]`.
#include <cstring>

#include "core/internal.h"
#include "ops/per_sample/choice_jobs.h"
#include "ops/per_sample/terms.h"
#include "runtime/each.h"

namespace gradvar::per_sample {
namespace {

void take_rows(const TakeRows& job, i64 first, i64 end) {
  const Axes& features = job.from.features;
  const i64 width = features.length, bytes = item_bytes(job.from.dtype);
  const i64 run = features.stride[0] == bytes ? features.size[0] : 1;
  for (i64 item = first * width; item < end * width; item += run) {
    std::memcpy(static_cast<char*>(job.to) + item * bytes,
                address_of(job.from, job.rows[item / width], 0, item % width), run * bytes);
  }
}

}  // namespace
}  // namespace gradvar::per_sample

using namespace gradvar;
using namespace gradvar::per_sample;

gradvar_status gradvar_internal_take_rows(const gradvar_tensor* from, const int64_t* rows,
                                          int64_t count, void* to, const gradvar_context* context) {
  return run(context, [&](Call& call) {
    check_samples(call, *from, "a factor", 1, from->dtype >= GRADVAR_INT32);
    const TakeRows job{{}, view_of(*from, ~0u), reinterpret_cast<const i64*>(rows), to};
    if (count) for_each_row(call, job, count, job.from.features.length, take_rows);
  });
}
