// Norms of short ragged samples, from the inner products of their positions.
#include "cpu/read.h"
#include "ops/per_sample/cpu.h"

namespace gradvar::GRADVAR_ISA {
namespace {

using namespace per_sample;

constexpr i64 kRun = 128, kStride = kRun + 8;  // features at a time, and room for a vector of zeros
constexpr int kAtOnce = 4;                     // inner products that share their first operand

// gram[i][j], for j <= i, over the positions of one sample.
void lower_gram(const View& view, const product::Pieces& pieces, i64 first, i64 depth,
                double (&gram)[kMostPaired][kMostPaired]) {
  alignas(64) double values[kMostPaired][kStride];
  const i64 length = view.positions.length, width = view.features.length;
  for (i64 i = 0; i < depth; ++i) clear(gram[i], round_up(i + 1, kAtOnce));
  for (i64 feature = 0; feature < width; feature += kRun) {
    const i64 count = lesser(kRun, width - feature);
    for (i64 i = 0; i < depth; ++i) {
      read_features(view, piece_at(pieces, first + i / length), i % length, {feature, count},
                    values[i]);
      store(values[i] + count, Vector<double>{});
      for (i64 j = 0; j <= i; j += kAtOnce) {
        Vector<double> sums[kAtOnce] = {};
        for (i64 c = 0; c < count; c += kLanes<double>) {
          GRADVAR_UNROLL for (int k = 0; k < kAtOnce; ++k) {
            sums[k] += load(values[i] + c) * load(values[lesser(j + k, i)] + c);
          }
        }
        GRADVAR_UNROLL for (int k = 0; k < kAtOnce; ++k) gram[i][j + k] += sum(sums[k]);
      }
    }
  }
}

}  // namespace

void norms_of_pairs(const PairNorms& job, i64 first, i64 end) {
  for (i64 sample = first; sample < end; ++sample) {
    const i64 depth = depth_of(job.pieces, sample, job.left.positions.length);
    double norm = 0, scale = infinity();
    if (depth <= kMostPaired) {
      double left[kMostPaired][kMostPaired], right[kMostPaired][kMostPaired];
      lower_gram(job.left, job.pieces, first_slot(job.pieces, sample), depth, left);
      lower_gram(job.right, job.pieces, first_slot(job.pieces, sample), depth, right);
      scale = 0;
      for (i64 i = 0; i < depth; ++i) {
        for (i64 j = 0; j <= i; ++j) {
          const double pair = (i == j ? 1 : 2) * left[i][j] * right[i][j];
          norm += pair;
          scale += magnitude(pair);
        }
      }
    }
    put_pairs(job, sample, norm, scale);
  }
}

}  // namespace gradvar::GRADVAR_ISA
