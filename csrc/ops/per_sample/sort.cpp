// Sorting on either device, with launches that follow from the sizes alone.
#include <algorithm>

#include "ops/per_sample/sort_jobs.h"
#include "ops/per_sample/steps.h"
#include "runtime/each.h"

namespace gradvar::per_sample {

template <class Keys>
void sort_keys(Call& call, const Keys& from, u64* keys, i64 count) {
  if (!call.on_gpu()) {
    for (i64 i = 0; call.ready() && i < count; ++i) keys[i] = key_at(from, i);
    if (call.ready() && !std::is_sorted(keys, keys + count)) std::sort(keys, keys + count);
    return;
  }
  const Call::Scope scope(call);
  int merges = 0;
  for (i64 run = kSortChunk; run < count; run *= kMergedRuns) ++merges;
  u64* const buffers[] = {keys, call.reserve<u64>(merges ? count : 0)};
  call.launch({PerSampleJob::kSource, Keys::kKernel, kSortThreads, sizeof(SortShared)},
              ceil_div(count, kSortChunk), SortChunks<Keys>{from, buffers[merges % 2], count});
  for (i64 run = kSortChunk; merges > 0; run *= kMergedRuns, --merges) {
    for_each(call, MergeKeys{{}, buffers[merges % 2], buffers[1 - merges % 2], count, run}, count);
  }
}

template void sort_keys(Call&, const TokenKeys&, u64*, i64);

product::Pieces sorted_pieces(Call& call, const View& ids, i64 pieces, i64 samples) {
  u64* keys = call.reserve<u64>(pieces);
  i64* starts = call.reserve<i64>(samples + 1);
  sort_keys(call, PieceKeys{ids, samples}, keys, pieces);
  for_each(call, FindStarts{{}, keys, pieces, starts}, samples + 1);
  return {keys, starts, pieces, static_cast<double>(pieces) / greater(samples, 1LL)};
}

}  // namespace gradvar::per_sample
