// The main loop for any factors: ragged, unaligned, converted, or a convolution's patches, which
// are read in place. It goes by a table of places, and through registers.
//
// For this loop a slab also has:
//
//   kPrefetches, if the multiprocessor has no second block to multiply while this one waits
//   store(slab, its direction, line, along, their direction, run, weights or null)
//   with_element(dtype, body), which calls body with a value of the type that is loaded
#pragma once

#include "primitives/product/cuda_tile.cuh"

namespace gradvar::product {

GRADVAR_DEVICE void note_place(Places& places, int index, const Place& place) {
  places.offset[index] = place.offset;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) places.at[axis][index] = place.at[axis];
}

template <class Slab, class Table>
GRADVAR_DEVICE void locate_features(Table& located, const Product& job, const Tile& tile) {
#pragma unroll 1
  for (int item = own_thread(); item < 2 * Slab::kSide; item += Slab::kThreads) {
    const int side = item / Slab::kSide, i = item % Slab::kSide;
    const View& view = side ? job.right : job.left;
    const i64 feature = (side ? tile.first_feature : tile.first_row) + i;
    note_place(located.features[side], i,
               i < (side ? tile.columns : tile.rows) ? place_of(view, view.features, feature)
                                                     : Place{kAbsent, {}});
  }
}

// The next kLocated summands of a tile's sum. Each piece counts as `length` positions, which is at
// least what it has. Finding one takes divisions, so all threads join in.
template <class Slab, class Shared>
GRADVAR_DEVICE void locate_positions(Shared& shared, const Product& job, const Target& target,
                                     i64 length, double factor) {
  auto& located = shared.general.located;
#pragma unroll 1
  for (int item = own_thread(); item < 2 * kLocated; item += Slab::kThreads) {
    const int side = item / kLocated, k = item % kLocated;
    const View& view = side ? job.right : job.left;
    Cursor at = located.cursors[side][k];
    at.position += k;
    note_place(located.positions[side], k, {kAbsent, {}});
    located.following[side][k] = 0;
    if (!settle(at, job.pieces, target, length)) continue;
    located.cursors[side][k] = {at.sample, at.position + (kLocated - k)};
    const Spot spot = spot_of(at, job.pieces, target, length);
    if (spot.position >= view.positions.length) continue;
    Place place = place_of(view, view.positions, spot.position);
    place.offset += spot.piece * view.sample_stride;
    note_place(located.positions[side], k, place);
    located.following[side][k] =
        static_cast<int>(lesser<i64>(view.positions.length - spot.position, 2 * kLocated));
    if (side == 0) located.weights[k] = static_cast<typename Slab::Value>(factor * spot.weight);
    if (spot.weight != spot.weight) shared.is_spoiled = true;
  }
}

// A thread's part of one factor's slab, between its loads and its stores. Adjacent threads take
// runs of `Size` elements that are adjacent in memory.
template <class Slab, class In, int Size, bool Windowed>
struct Share {
  static constexpr int kRuns = Slab::kDepth * Slab::kSide / Size / Slab::kThreads;
  UnalignedRun<In, Size> runs[kRuns];
  unsigned shifts;  // a byte for each
  static_assert(Size == 1 || kRuns <= 4);

  // body(run, its line, its start along that)
  template <class Body>
  GRADVAR_DEVICE void for_runs(bool along_depth, Body body) {
    // As a division, this choice of two constants would be a real one.
    const int bits = __popc((along_depth ? Slab::kDepth : Slab::kSide) - 1);
    const int element = own_thread() * Size, step = Slab::kThreads * Size >> bits;
#pragma unroll
    for (int j = 0; j < kRuns; ++j)
      body(j, (element >> bits) + j * step, element & ((1 << bits) - 1));
  }

  template <class Table>
  __device__ __forceinline__ void load(const Table& located, const View& view, int side, int first,
                                       bool along_depth) {
    const Places& own = along_depth ? located.positions[side] : located.features[side];
    const Places& lines = along_depth ? located.features[side] : located.positions[side];
    for_runs(along_depth, [&](int j, int line, int along) {
      along += along_depth ? first : 0;
      line += along_depth ? 0 : first;
      bool inside = (own.offset[along] != kAbsent) & (lines.offset[line] != kAbsent);
#pragma unroll
      for (int axis = 0; axis < 3 * Windowed; ++axis) {
        inside &= within(view, axis, own.at[axis][along] + lines.at[axis][line]);
      }
      const char* address = view.data - view.origin + own.offset[along] + lines.offset[line];
      shifts |= runs[j].load(address, inside) << j % 4 * 8;
    });
  }

  __device__ __forceinline__ void store(char* slab, const Reading& reading, int side,
                                        const typename Slab::Value* weights) const {
    const bool along_depth = reading.loadings[side].along_depth;
    for_runs(along_depth, [&](int j, int line, int along) {
      Slab::store(slab, reading.along_depth, line, along, along_depth,
                  runs[j].get(shifts >> j % 4 * 8), weights);
    });
  }
};

// An unaligned run is cut out of the two around it, so it needs a line that goes on past the slab.
template <class Slab, class Shared>
GRADVAR_DEVICE bool suits_runs(const Shared& shared, const View& view, Loading loading, int side,
                               int first) {
  constexpr int kRun = Packet<typename Slab::Element>::kSize;
  if (loading.unit != Loading::kUnalignedRuns) return loading.unit == Loading::kAlignedRuns;
  if (loading.along_depth) {
    return shared.general.located.following[side][first] >= Slab::kDepth + kRun;
  }
  const Tile& tile = shared.tile;
  const i64 features = side ? tile.columns : tile.rows;
  return features % kRun == 0 &&
         (side ? tile.first_feature : tile.first_row) + features + kRun <= view.features.length;
}

// body(an empty Share of the kind that suits this factor's slab at `first`)
template <class Slab, class Shared, class Body>
GRADVAR_DEVICE void with_share(const Shared& shared, const Product& job, const Reading& reading,
                               int side, int first, Body body) {
  const View& view = side ? job.right : job.left;
  const bool in_runs = suits_runs<Slab>(shared, view, reading.loadings[side], side, first);
  Slab::with_element(view.dtype, [&](auto type) {
    using In = decltype(type);
    if (in_runs) {
      body(Share<Slab, In, Packet<typename Slab::Element>::kSize, false>{});
    } else if (view.windowed) {
      body(Share<Slab, In, 1, true>{});
    } else {
      body(Share<Slab, In, 1, false>{});
    }
  });
}

// add(left slab, right slab, the summands in them, the weight of the first), for all of the
// stretch. With `IsOfOneWeight`, that is the weight of all.
template <class Slab, bool IsOfOneWeight, class Shared, class Add>
GRADVAR_DEVICE void general_loop(Shared& shared, const Product& job, const Reading& reading,
                                 const Stretch& stretch, double factor, Add add) {
  static_assert(kLocated % Slab::kDepth == 0 && Slab::kSide <= kLocated);
  constexpr int kRun = Packet<typename Slab::Element>::kSize;
  auto& located = shared.general.located;
  const i64 length = round_up(job.left.positions.length,
                              IsOfOneWeight && stretch.target.weights ? Slab::kDepth : 1);
  __syncthreads();  // the stages are free
  locate_features<Slab>(located, job, shared.tile);
  for (int item = own_thread(); item < 2 * kLocated; item += Slab::kThreads) {
    located.cursors[item / kLocated][item % kLocated] = {stretch.output, stretch.first};
  }
  if (threadIdx.x == 0) {
    const i64 whole = pieces_of(job.pieces, stretch.target, stretch.output) * length;
    shared.depth = lesser(whole - stretch.first, stretch.count);
    shared.is_spoiled = false;
  }
  __syncthreads();  // the depth is written

  // Any kind of Share, while it waits for the slab before it to be multiplied.
  constexpr int kStagedWords =
      Slab::kPrefetches ? sizeof(Share<Slab, typename Slab::Element, kRun, false>) / 4 : 1;
  struct {
    unsigned words[kStagedWords];
  } staged[2] = {};
  auto& slabs = shared.general.slabs;
  const auto load = [&](int side, int first) {
    with_share<Slab>(shared, job, reading, side, first, [&](auto share) {
      share.load(located, side ? job.right : job.left, side, first,
                 reading.loadings[side].along_depth);
      if constexpr (Slab::kPrefetches) {
        static_assert(sizeof share <= sizeof staged[0]);
        GRADVAR_MEMCPY(&staged[side], &share, sizeof share);
      } else {
        share.store(slabs[side], reading, side, side ? nullptr : located.weights + first);
      }
    });
  };
  const auto store_staged = [&](int side, int first) {
    with_share<Slab>(shared, job, reading, side, first, [&](auto share) {
      GRADVAR_MEMCPY(&share, &staged[side], sizeof share);
      share.store(slabs[side], reading, side, nullptr);
    });
  };
  using Value = typename Slab::Value;
  constexpr int kAhead = Slab::kPrefetches ? Slab::kDepth : 0;
  Value weight = 0;
  for (i64 next = 0; next < shared.depth + kAhead; next += Slab::kDepth) {
    const int first = static_cast<int>(next) & (kLocated - 1);
    const bool has_next = next < shared.depth;
    if constexpr (Slab::kPrefetches) {
      __syncthreads();  // the previous slabs are used up
      const int earlier = (first - kAhead) & (kLocated - 1);
      if (next > 0) store_staged(0, earlier), store_staged(1, earlier);
      staged[0] = staged[1] = {};       // which frees their registers
      if (first == 0) __syncthreads();  // the places are used up
    }
    if (first == 0 && has_next) locate_positions<Slab>(shared, job, stretch.target, length, factor);
    __syncthreads();  // the places are written, and the slabs are stored or used up
    const Value earlier_weight = weight;
    weight = shared.is_spoiled ? static_cast<Value>(not_a_number()) : located.weights[first];
    if constexpr (Slab::kPrefetches) {
      if (has_next) load(0, first), load(1, first);
    } else {
#pragma unroll 1
      for (int side = 0; side < 2; ++side) load(side, first);
      __syncthreads();  // the slabs are stored, and the places are used up
    }
    if (next < kAhead) continue;
    add(slabs[0], slabs[1],
        static_cast<int>(lesser<i64>(Slab::kDepth, shared.depth - next + kAhead)),
        Slab::kPrefetches ? earlier_weight : weight);
  }
  __syncthreads();  // the last slabs are used up
}

}  // namespace gradvar::product
