// One task of the fused product: a tile of the parameter, over a slab of the samples.
#include "ops/per_sample/cpu.h"
#include "primitives/product/cpu_blocks.h"
#include "primitives/reduce/cpu_buckets.h"

namespace gradvar::GRADVAR_ISA {
namespace {

using namespace per_sample;
using reduce::kGroups;

static_assert(kTileRowBytes / sizeof(float) <= kConvColumns, "the widest tile is a convolution's");

// The sink that keeps a tile's statistics. They stay in L2 until `commit`. The sums and moments
// lack the scale until they leave it.
template <class T>
class Statistics {
 public:
  static constexpr bool kBySample = true;

  Statistics(const FusedTasks& tasks, i64 task, int groups_done, T* scratch, const Worker& worker)
      : tasks_(tasks),
        job_(tasks.job),
        worker_(worker),
        task_(task),
        tile_(tile_at(job_.product, job_.tiling, task % tasks.tiles)),
        first_(task / tasks.tiles * tasks.slab_samples),
        count_(lesser(tasks.slab_samples, job_.product.target.samples - first_)),
        stride_(tasks.is_windowed ? round_up(tile_.rows, kLanes<T>)
                                  : padded_stride<T>(tile_.columns)),
        is_grouped_(tasks.groups.sums),
        keeps_moments_(job_.state.deviations),
        keeps_sums_(is_grouped_ || (!keeps_moments_ && (job_.sum || job_.state.mean))),
        groups_done_(groups_done),
        norms_(job_.tile_norms + task % tasks.tiles * job_.product.target.samples),
        unfinished_(scratch),
        sums_(scratch + tasks.array_size),
        means_(scratch + 2 * tasks.array_size),
        deviations_(scratch + 3 * tasks.array_size),
        scales_(scratch + 4 * tasks.array_size),
        spare_(scratch + kTaskArrays * tasks.array_size) {}

  // False if float32 was not enough. Then nothing has been written but the first `groups_done()`.
  bool run() {
    if (job_.scale.data) gather_scales();
    const Walk walk(job_.product, first_, first_ + count_, is_grouped_ ? kGroups : 1,
                    is_grouped_ ? lesser<i64>(kGroups, count_) : 1);
    if (tasks_.is_windowed) {
      window_blocks(job_.product, tile_, tasks_.boxes, walk, kLift<T>, spare_, *this);
    } else {
      packed_blocks<false>(job_.product, tile_, walk, kLift<T>, spare_, *this);
    }
    if (is_cancelled_) return true;
    if (!is_sound_) return false;
    while (is_grouped_ && groups_done_ < kGroups) {
      if (!wait_for_turn(tasks_.group_turns + groups_done_, task_, worker_)) return true;
      pass_turn(tasks_.group_turns + groups_done_++);
    }
    return commit();
  }

  int groups_done() const { return groups_done_; }

  i64 first_column(i64) const { return 0; }

  template <int Vectors>
  GRADVAR_MEMBER void approach(i64 row, i64 column) const {
    const i64 at = row * stride_ + column;
    if (job_.scale.data) prefetch_tile<Vectors>(scales_ + at, stride_);
    if (is_unfinished_) prefetch_tile<Vectors>(unfinished_ + at, stride_);
    if (keeps_sums_) prefetch_tile<Vectors>(sums_ + at, stride_);
    if (keeps_moments_) {
      prefetch_tile<Vectors>(means_ + at, stride_);
      prefetch_tile<Vectors>(deviations_ + at, stride_);
    }
  }

  template <int Vectors>
  GRADVAR_MEMBER void take(Vector<T> (&gradient)[kProductRows][Vectors], i64 row, i64 column,
                           const Segment& segment, int index) {
    const i64 stride = stride_, corner = row * stride + column;
    const auto at = [=](int r, int v) { return r * stride + v * kLanes<T>; };
    T *const unfinished = unfinished_ + corner, *const sums = sums_ + corner;
    T *const means = means_ + corner, *const deviations = deviations_ + corner;
    if (!segment.starts) {
      for_tile<Vectors>([&](int r, int v) { gradient[r][v] += load(unfinished + at(r, v)); });
    }
    if (!segment.ends) {
      return for_tile<Vectors>([&](int r, int v) { store(unfinished + at(r, v), gradient[r][v]); });
    }

    for (i64 i = 0; i < tasks_.lookup_count; ++i) {
      add_tokens(tasks_.lookups[i], segment.sample, row, column, Vectors * kLanes<T>,
                 reinterpret_cast<T*>(gradient));
    }

    Vector<T> squares[Vectors] = {};
    if (job_.scale.data) {
      for_tile<Vectors>([&](int r, int v) {
        const Vector<T> scaled = gradient[r][v] * load(scales_ + corner + at(r, v));
        squares[v] += scaled * scaled;
      });
    } else {
      for_tile<Vectors>([&](int r, int v) { squares[v] += gradient[r][v] * gradient[r][v]; });
    }
    GRADVAR_UNROLL for (int v = 1; v < Vectors; ++v) squares[0] += squares[v];
    squares_[index] += squares[0];

    if (keeps_sums_ && seen_in_round_ + index == 0) {
      for_tile<Vectors>([&](int r, int v) { store(sums + at(r, v), gradient[r][v]); });
    } else if (keeps_sums_) {
      for_tile<Vectors>(
          [&](int r, int v) { store(sums + at(r, v), load(sums + at(r, v)) + gradient[r][v]); });
    }
    if (keeps_moments_ && seen_ + index == 0) {
      for_tile<Vectors>([&](int r, int v) {
        store(means + at(r, v), gradient[r][v]);
        store(deviations + at(r, v), Vector<T>{});
      });
    } else if (keeps_moments_) {
      const T share = 1 / static_cast<T>(seen_ + index + 1);
      for_tile<Vectors>([&](int r, int v) {
        Vector<T> mean = load(means + at(r, v)), deviation = load(deviations + at(r, v));
        add_sample(gradient[r][v], share, mean, deviation);
        store(means + at(r, v), mean);
        store(deviations + at(r, v), deviation);
      });
    }
  }

  bool end_block(const Block& block) {
    for (int index = 0; index < block.segment_count; ++index) {
      const Segment& segment = block.segments[index];
      is_unfinished_ = !segment.ends;
      if (is_unfinished_) break;
      const double norm = sum(squares_[index]);
      squares_[index] = Vector<T>{};
      is_sound_ &= sizeof(T) == 8 || is_sound_square(norm);
      norms_[segment.sample] = norm / (kLift<T> * kLift<T>);
      ++seen_, ++seen_in_round_;
    }
    if (is_sound_ && block.ends_round && is_grouped_) end_group();
    is_cancelled_ |= !keep_going(worker_, 0);
    return is_sound_ && !is_cancelled_;
  }

 private:
  struct Matrix {
    const T* data;
    i64 stride;
  };

  // An array of the tile, with the parameter's own rows. A convolution's is turned into `spare`.
  Matrix upright(const T* array, T* spare) const {
    if (!tasks_.is_windowed) return {array, stride_};
    const i64 stride = round_up(tile_.columns, kLanes<T>);
    turn_tile(tile_, array, stride_, spare, stride);
    return {spare, stride};
  }

  i64 start_of_row(i64 row) const {
    const Band& band = job_.product.target.band;
    return (tile_.first_row + row - band.first_row) * band.columns + tile_.first_column;
  }

  // As the other arrays lie, with zeros around them.
  void gather_scales() {
    const i64 lines = tasks_.is_windowed ? tile_.columns : tile_.rows;
    const i64 down = tasks_.is_windowed ? 1 : stride_, across = tasks_.is_windowed ? stride_ : 1;
    clear(scales_, round_up(lines, kProductRows) * stride_);
    for (i64 row = 0; row < tile_.rows; ++row) {
      const Scale scale = from_parameter(job_.scale, start_of_row(row));
      for (i64 c = 0, columns = tile_.columns; c < columns; ++c)
        scales_[row * down + c * across] = static_cast<T>(scale_at(scale, c));
    }
  }

  // values times a row's scales, to the `Power` of 1 or 2, and times `factor`.
  template <int Power>
  void scale_row(i64 row, double factor, const T* values, double* to) const {
    const Scale scale = from_parameter(job_.scale, start_of_row(row));
    for (i64 c = 0, columns = tile_.columns; c < columns; ++c) {
      const double own = factor * scale_at(scale, c);
      to[c] = (Power == 2 ? own * own : own) * values[c];
    }
  }

  // Adds what a lookup gives to a register tile, which has `width` columns.
  void add_tokens(const Tokens& tokens, i64 sample, i64 row, i64 column, i64 width,
                  T* gradient) const {
    const product::Lookup& lookup = tokens.lookup;
    const i64 first = tile_.first_row + row,
              end = first + lesser<i64>(kProductRows, tile_.rows - row);
    const i64 length = lookup.indices.positions.length;
    const i64 from = first_slot(lookup.pieces, sample) * length,
              to = first_slot(lookup.pieces, sample + 1) * length;
    const Range columns{tile_.first_column + column, lesser(width, tile_.columns - column)};
    const auto factor = static_cast<T>(kLift<T> * lookup.factor / job_.product.factor);
    // Keys go by row and then by token, so each search skips the other samples of one row.
    i64 at = 0;
    for (u64 wanted = first << 32 | from;;) {
      at += first_key_from(tokens.keys + at, tokens.count - at, wanted);
      if (at == tokens.count || row_of(tokens.keys[at]) >= end) return;
      const u64 key = tokens.keys[at];
      const i64 own = row_of(key), token = static_cast<unsigned>(key);
      if (token < from || token >= to) {
        wanted = (own + (token >= to)) << 32 | from;
        continue;
      }
      T values[kProductColumns<T>];
      read_features(lookup.rows, piece_of(tokens, key), position_of(tokens, key), columns, values);
      for (i64 c = 0; c < columns.count; ++c)
        gradient[(own - first) * width + c] += factor * values[c];
      wanted = key + 1;
    }
  }

  // Tiles share buckets, so tasks take turns at each group, in an order that no thread count
  // changes.
  void end_group() {
    const int group = round_++;
    seen_in_round_ = 0;
    if (!keeps_moments_) {  // `means_` then holds the sum of the groups
      const i64 lines = tasks_.is_windowed ? tile_.columns : tile_.rows;
      for (i64 i = 0; i < lines * stride_; i += kLanes<T>) {
        store(means_ + i, group ? load(means_ + i) + load(sums_ + i) : load(sums_ + i));
      }
    }
    if (group < groups_done_) return;
    const Matrix sums = upright(sums_, unfinished_);
    is_cancelled_ = !wait_for_turn(tasks_.group_turns + group, task_, worker_);
    if (is_cancelled_) return;
    const reduce::Groups& groups = tasks_.groups;
    double* buckets = groups.sums + (groups.sample + group) % kGroups * groups.buckets;
    const double factor = job_.product.factor / kLift<T>;
    for (i64 row = 0; row < tile_.rows; ++row) {
      // The buckets are in another core's cache, and a row is too short for the hardware to see.
      const i64 next = (groups.parameter + start_of_row(row + 2)) % reduce::kBuckets;
      for (i64 c = 0; c < tile_.columns; c += 8) __builtin_prefetch(buckets + next + c, 1, 2);
      const i64 first = groups.parameter + start_of_row(row);
      if (job_.scale.data) {
        double scaled[kConvColumns];
        scale_row<1>(row, factor, sums.data + row * sums.stride, scaled);
        add_to_buckets(buckets, first, 1, scaled, tile_.columns);
      } else {
        add_to_buckets(buckets, first, factor, sums.data + row * sums.stride, tile_.columns);
      }
    }
    pass_turn(tasks_.group_turns + groups_done_++);
  }

  bool has_sound_moments(Matrix means, Matrix deviations) const {
    // Only the first slab may read the state, since the others' predecessors write it.
    const bool has_earlier = job_.state.count && first_ == 0;
    const double lift = kLift<T> / job_.product.factor, count = static_cast<double>(count_);
    const i64 columns = tile_.columns;
    int faults = 0;
    for (i64 row = 0; row < tile_.rows && !faults; ++row) {
      const T *mean = means.data + row * means.stride, *own = deviations.data + row * means.stride;
      const double* earlier = job_.state.deviations + start_of_row(row);
      const Scale scale = from_parameter(job_.scale, start_of_row(row));
      for (i64 c = 0; c < columns && has_earlier; ++c) {
        const double undone = scale_at(scale, c) != 0 ? lift / scale_at(scale, c) : 0;
        faults |= !are_sound_moments(count, mean[c], own[c], earlier[c] * undone * undone);
      }
      for (i64 c = 0; c < columns && !has_earlier; ++c)
        faults |= !are_sound_moments(count, mean[c], own[c], 0);
    }
    return !faults;
  }

  template <class Out>
  void put_sum(Out* to, const T* values, T factor) const {
    const i64 columns = tile_.columns;
    if (job_.adds_to_sum || first_) {
      for (i64 c = 0; c < columns; ++c) to[c] += static_cast<Out>(factor * values[c]);
    } else {
      for (i64 c = 0; c < columns; ++c) to[c] = static_cast<Out>(factor * values[c]);
    }
  }

  // Slabs take turns at their tile.
  bool commit() {
    if (!keeps_moments_ && !keeps_sums_) return true;
    const Matrix values = upright(keeps_moments_ || is_grouped_ ? means_ : sums_, unfinished_);
    const Matrix deviations = keeps_moments_ ? upright(deviations_, sums_) : values;
    if (sizeof(T) == 4 && keeps_moments_ && !has_sound_moments(values, deviations)) return false;
    i64* const turn = tasks_.tile_turns + task_ % tasks_.tiles;
    if (!wait_for_turn(turn, task_ / tasks_.tiles, worker_)) return true;

    const i64 columns = tile_.columns, count = count_;
    const double factor = job_.product.factor / kLift<T>;
    const double mean_factor = keeps_moments_ ? factor : factor / count;
    const auto sum_factor = static_cast<T>((keeps_moments_ ? count : 1) / kLift<T>);
    const reduce::State state{job_.state.count + first_, job_.state.mean, job_.state.deviations};
    for (i64 row = 0; row < tile_.rows; ++row) {
      const i64 start = start_of_row(row);
      const T *value = values.data + row * values.stride,
              *own = deviations.data + row * values.stride;
      if (job_.sum && job_.sum_dtype == Dtype::kFloat32) {
        put_sum(static_cast<float*>(job_.sum) + start, value, sum_factor);
      } else if (job_.sum) {
        put_sum(static_cast<double*>(job_.sum) + start, value, sum_factor);
      }
      if (!state.mean) continue;
      // Through memory: fused with the merge's subtraction, equal means would differ.
      double means[kConvColumns], squares[kConvColumns];
      scale_row<1>(row, mean_factor, value, means);
      scale_row<2>(row, factor, own, squares);
      asm("" : "+m"(means));
      for (i64 c = 0; c < columns; ++c) merge(state, start + c, count, means[c], squares[c]);
    }
    pass_turn(turn);
    return true;
  }

  const FusedTasks& tasks_;
  const Fused& job_;
  const Worker& worker_;
  const i64 task_;
  const Tile tile_;
  const i64 first_, count_;  // of the slab's samples
  const i64 stride_;
  const bool is_grouped_, keeps_moments_, keeps_sums_;
  bool is_unfinished_ = false, is_sound_ = true, is_cancelled_ = false;
  int groups_done_, round_ = 0;
  int seen_ = 0, seen_in_round_ = 0;  // samples, before the block at hand
  double* const norms_;
  T *const unfinished_, *const sums_, *const means_, *const deviations_, *const scales_,
                                                                             *const spare_;
  Vector<T> squares_[kBlockDepth] = {};  // of each segment of the block
};

}  // namespace

template <class T>
void fused_task(const FusedTasks& tasks, i64 task, double* scratch, const Worker& worker) {
  int groups_done = 0;
  // Among two samples, some entry's mean is all but sure to be too large for float32.
  const reduce::State& state = tasks.job.state;
  const bool is_hopeless = state.deviations && state.count + tasks.job.product.target.samples <= 2;
  if (sizeof(T) == 4 && !is_hopeless) {
    Statistics<float> quick(tasks, task, 0, reinterpret_cast<float*>(scratch), worker);
    if (quick.run()) return;
    groups_done = quick.groups_done();
  }
  Statistics<double>(tasks, task, groups_done, scratch, worker).run();
}

template void fused_task<float>(const FusedTasks&, i64, double*, const Worker&);
template void fused_task<double>(const FusedTasks&, i64, double*, const Worker&);

}  // namespace gradvar::GRADVAR_ISA
