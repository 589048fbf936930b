// Sorting on either device, with launches that follow from the sizes alone.
#include <algorithm>

#include "ops/per_sample/sort_jobs.h"
#include "ops/per_sample/steps.h"
#include "runtime/each.h"

namespace gradvar::per_sample {

void sort_keys(Call& call, u64* keys, i64 count) {
  if (!call.on_gpu()) {
    if (call.ready() && !std::is_sorted(keys, keys + count)) std::sort(keys, keys + count);
    return;
  }
  const Call::Scope scope(call);
  int merges = 0;
  for (i64 run = kSortChunk; run < count; run *= kMergedRuns) ++merges;
  u64* const buffers[] = {keys, call.reserve<u64>(merges ? count : 0)};
  call.launch({PerSampleJob::kSource, "per_sample_sort_chunks", kSortThreads, sizeof(SortShared)},
              ceil_div(count, kSortChunk), SortChunks{keys, buffers[merges % 2], count});
  for (i64 run = kSortChunk; merges > 0; run *= kMergedRuns, --merges) {
    for_each(call, MergeKeys{{}, buffers[merges % 2], buffers[1 - merges % 2], count, run}, count);
  }
}

product::Pieces sorted_pieces(Call& call, const View& ids, i64 pieces, i64 samples) {
  u64* keys = call.reserve<u64>(pieces);
  i64* starts = call.reserve<i64>(samples + 1);
  for_each(call, KeyPieces{{}, ids, samples, keys}, pieces);
  sort_keys(call, keys, pieces);
  for_each(call, FindStarts{{}, keys, pieces, starts}, samples + 1);
  return {keys, starts, pieces, static_cast<double>(pieces) / greater(samples, 1LL)};
}

}  // namespace gradvar::per_sample
