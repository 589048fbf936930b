// The order in which a CPU goes through a product's sum, cut into blocks that fit in its cache.
#pragma once

#include "cpu/read.h"
#include "primitives/product/cpu.h"

namespace gradvar::GRADVAR_ISA {
namespace {

using namespace product;

// Adjacent positions of one piece. A sample without pieces is one stretch of none.
struct Stretch {
  i64 piece;
  Range positions;
  double weight;
};

// The part of a block that belongs to one sum: a sample's, or a whole output's.
struct Segment {
  i64 sample;
  int depth;
  bool starts, ends;
};

struct Block {
  Stretch stretches[kBlockDepth];
  Segment segments[kBlockDepth];
  int stretch_count, segment_count, depth;
  bool ends_round;
};

// Round k has the samples first + k, first + k + step, ... below `end`.
class Walk {
 public:
  Walk(const Product& job, i64 first, i64 end, i64 step, i64 rounds)
      : job_(job), first_(first), end_(end), step_(step), rounds_(rounds), sample_(first) {}

  // Takes up to `most` positions, from one piece if `one_piece`. False when none are left. With
  // `by_sample` a block holds whole samples where they fit; without, a round is a single sum.
  bool next(Block& block, i64 most, bool by_sample, bool one_piece = false) {
    if (round_ == rounds_) return false;
    const i64 length = job_.left.positions.length;
    const bool is_first = sample_ == first_ + round_ && position_ == 0;
    block.stretch_count = block.segment_count = block.depth = 0;
    while (sample_ < end_ && block.depth < most && block.stretch_count < kBlockDepth) {
      const i64 depth = depth_of(job_.pieces, sample_, length);
      const bool starts = position_ == 0;
      if (by_sample && starts && block.depth && block.depth + depth > most) break;
      const i64 slot = first_slot(job_.pieces, sample_) + (starts ? 0 : position_ / length);
      const i64 at = starts ? 0 : position_ % length;
      const int count = depth ? static_cast<int>(lesser(length - at, most - block.depth)) : 0;
      block.stretches[block.stretch_count++] = {
          depth ? piece_at(job_.pieces, slot) : 0, {at, count}, weight_of(job_.target, sample_)};
      if (!block.segment_count || (by_sample && starts)) {
        block.segments[block.segment_count++] = {sample_, 0, by_sample ? starts : is_first, false};
      }
      Segment& segment = block.segments[block.segment_count - 1];
      segment.depth += count;
      block.depth += count;
      position_ += count;
      if (position_ == depth) position_ = 0, sample_ += step_;
      segment.ends = by_sample ? position_ == 0 : sample_ >= end_;
      if (one_piece) break;
    }
    block.ends_round = sample_ >= end_;
    if (block.ends_round) sample_ = first_ + ++round_;
    return true;
  }

  // Where in its piece the next block starts.
  i64 position() const { return position_ % job_.left.positions.length; }

 private:
  const Product& job_;
  const i64 first_, end_, step_, rounds_;
  i64 sample_, round_ = 0, position_ = 0;
};

// The cache lines of the next block. One core reads its last-level cache at a few bytes a cycle, so
// copying a block from there would take a quarter as long as multiplying it. The multiplication
// asks for them meanwhile, one at a time.
class Ahead {
 public:
  explicit Ahead(u64* lines) : lines_(lines) { restart(); }

  void restart() { next_ = end_ = lines_; }

  void add(const View& view, const Stretch& stretch, Range features) {
    if (view.windowed || !stretch.positions.count) return;
    const bool along_features = is_contiguous(view, view.features) && view.features.length > 1;
    if (!along_features && !is_contiguous(view, view.positions)) return;
    const Range runs = along_features ? stretch.positions : features;
    const Axes& across = along_features ? view.positions : view.features;
    const i64 item = item_bytes(view.dtype);
    const Range along = along_features ? features : stretch.positions;
    const u64 start =
        reinterpret_cast<u64>(view.data) + stretch.piece * view.sample_stride + along.first * item;
    for (i64 run = runs.first; run < runs.first + runs.count; ++run) {
      const u64 from = start + offset_of(across, run);
      const i64 count = ceil_div(from % 64 + along.count * item, 64);
      if (end_ + count > lines_ + kMostAhead) return;
      u64* to = end_;
      for (i64 line = 0; line < count; line += kLanes<u64>) {
        store(to + line, from + 64 * (line + lane_numbers<u64>()));
      }
      end_ = to + count;
    }
  }

  // What follows the last line is asked for again and again, so it is one that is at hand.
  void close() {
    for (i64 i = 0; i < kBlockDepth; ++i) end_[i] = reinterpret_cast<u64>(end_);
  }

  // At most kBlockDepth.
  const u64* take(i64 count) {
    const u64* taken = next_;
    next_ = lesser(next_ + count, end_);
    return taken;
  }

 private:
  u64 *const lines_, *next_, *end_;
};

}  // namespace
}  // namespace gradvar::GRADVAR_ISA
