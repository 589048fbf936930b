// Sorting on either device, with launches that follow from the sizes alone.
#include <algorithm>

#include "ops/per_sample/sort_jobs.h"
#include "ops/per_sample/steps.h"
#include "runtime/each.h"

namespace gradvar::per_sample {

i64 sortable_count(const Call& call, i64 count) {
  i64 padded = call.on_gpu() ? 1 : count;
  while (padded < count) padded *= 2;
  return padded;
}

void sort_keys(Call& call, u64* keys, i64 count) {
  if (!call.on_gpu()) {
    if (call.ready() && !std::is_sorted(keys, keys + count)) std::sort(keys, keys + count);
    return;
  }
  for (i64 block = 2; block <= count; block *= 2) {
    for (i64 distance = block / 2; distance > 0; distance /= 2) {
      for_each(call, SortRound{{}, keys, block, distance}, count / 2);
    }
  }
}

product::Pieces sorted_pieces(Call& call, const View& ids, i64 pieces, i64 samples) {
  const i64 padded = sortable_count(call, pieces);
  u64* keys = call.reserve<u64>(padded);
  i64* starts = call.reserve<i64>(samples + 1);
  for_each(call, KeyPieces{{}, ids, samples, pieces, keys}, padded);
  sort_keys(call, keys, padded);
  for_each(call, FindStarts{{}, keys, pieces, starts}, samples + 1);
  return {keys, starts, pieces, static_cast<double>(pieces) / greater(samples, 1LL)};
}

}  // namespace gradvar::per_sample
