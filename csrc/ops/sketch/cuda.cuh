// A block transforms one run of a factor at a time in shared memory, and each thread picks its
// draws from that into registers. A row of the table is a packet: positions, or samples.
#pragma once

#include "cuda/device.cuh"
#include "ops/sketch/params.h"

namespace gradvar::sketch {

template <class T>
GRADVAR_DEVICE Packet<T>& row_at(Shared<T>& shared, int index) {
  return *reinterpret_cast<Packet<T>*>(shared.table[index + (index >> 3)]);
}

// Two threads share each butterfly, with half of a row each. That keeps all of a block busy on a
// full table, and leaves registers for the draws.
template <int Levels, class T>
GRADVAR_DEVICE void sweep(Shared<T>& shared, int bits, int level) {
  struct alignas(8) Half {
    T at[Packet<T>::kSize / 2];
  };
  const int butterfly = threadIdx.x / 2;
#pragma unroll 1
  for (int item = butterfly; item < 1 << (bits - Levels); item += kThreads / 2) {
    const int first = item >> level << (level + Levels) | (item & ((1 << level) - 1));
    const auto half_of = [&](int i) {
      return reinterpret_cast<Half*>(&row_at(shared, first + (i << level))) + threadIdx.x % 2;
    };
    Half rows[1 << Levels];
    GRADVAR_UNROLL_HOT
    for (int i = 0; i < 1 << Levels; ++i) rows[i] = *half_of(i);
    GRADVAR_UNROLL_HOT
    for (int distance = 1; distance < 1 << Levels; distance *= 2) {
      GRADVAR_UNROLL_HOT
      for (int i = 0; i < 1 << Levels; ++i) {
        if (i & distance) continue;
        GRADVAR_UNROLL_HOT
        for (int lane = 0; lane < Packet<T>::kSize / 2; ++lane) {
          const T low = rows[i].at[lane], high = rows[i + distance].at[lane];
          rows[i].at[lane] = low + high, rows[i + distance].at[lane] = low - high;
        }
      }
    }
    GRADVAR_UNROLL_HOT
    for (int i = 0; i < 1 << Levels; ++i) *half_of(i) = rows[i];
  }
  __syncthreads();
}

// The table becomes the transform of row_of(0), ..., row_of(2^bits - 1).
template <class T, class RowOf>
GRADVAR_DEVICE void transform_into(Shared<T>& shared, int bits, RowOf row_of) {
  __syncthreads();  // others may still be picking
  for (int i = threadIdx.x; i < 1 << bits; i += kThreads) row_at(shared, i) = row_of(i);
  __syncthreads();
  int level = 0;
  for (; level + 3 <= bits; level += 3) sweep<3>(shared, bits, level);
  if (bits - level == 2) sweep<2>(shared, bits, level);
  if (bits - level == 1) sweep<1>(shared, bits, level);
}

// Which draws, part and samples a block has, and where their sums go.
struct Share {
  __device__ explicit Share(const Parameters& given) {
    const i64 ranges = ceil_div(given.job.size, kBlockDraws), rest = blockIdx.x / ranges;
    first_draw = blockIdx.x % ranges * kBlockDraws + threadIdx.x;
    part = rest % given.parts, unit = rest / given.parts;
#pragma unroll
    for (int d = 0; d < kDrawsPerThread; ++d) {
      draws[d] = word(given.job.map.draws, first_draw + d * kThreads);
    }
  }

  template <class T>
  __device__ void put(const Parameters& given, i64 sample, int d, T sum) const {
    const Job& job = given.job;
    const i64 draw = first_draw + d * kThreads, at = sample * job.size + draw;
    if (draw >= job.size || sample >= job.samples) return;
    const auto value = static_cast<float>(static_cast<T>(job.weight) * sum);
    float& to =
        given.parts > 1 ? given.partial[part * job.samples * job.size + at] : job.sketches[at];
    to = (given.parts > 1 ? 0 : to) + (draws[d] & kDrawSign ? -value : value);
  }

  i64 first_draw, part, unit;
  u64 draws[kDrawsPerThread];
};

// The draw's entry of the transform of a stretch, whose indices are `shift` bits up in a draw.
template <class T>
GRADVAR_DEVICE Packet<T> picked(Shared<T>& shared, const Stretch& stretch, int shift, u64 draw) {
  Packet<T> row = row_at(shared, static_cast<int>(draw >> shift) & ((1 << stretch.bits) - 1));
  const bool is_negative = has_odd_bits(draw >> shift & stretch.origin);
  GRADVAR_UNROLL_HOT
  for (T& value : row.at) value = is_negative ? -value : value;
  return row;
}

// A GPU cannot refuse an index or an owner that is out of range, so those weigh NaN.
template <class T>
GRADVAR_DEVICE void locate(const Job& job, i64 sample, i64 position, i64 end, Shared<T>& shared) {
  const int lane = threadIdx.x;
  shared.weights[lane] = 0, shared.rows[lane] = 0;
  if (position >= end) return;
  const product::Spot spot = spot_at(job, sample, position);
  double weight = spot.weight;
  for (int side = 0; side < 2; ++side) {
    const View& view = side ? job.right : job.left;
    shared.places[side][lane] = place_of(view, view.positions, spot.position);
    shared.places[side][lane].offset += spot.piece * view.sample_stride;
  }
  if (job.source == Source::kLookup) {
    const i64 row = index_at(job.left, spot.piece, spot.position);
    const bool is_inside = row >= 0 && row < job.count;
    shared.rows[lane] = is_inside ? row : 0;
    if (is_negated(job.map.row_signs, job.first + shared.rows[lane])) weight = -weight;
    weight = !is_inside ? not_a_number() : row == job.skipped_row ? 0 : weight;
  }
  shared.weights[lane] = static_cast<T>(weight);
}

// body(stretch), with each stretch of one side in the table. Index i is feature i + shift.
template <class T, class Body>
GRADVAR_DEVICE void for_tables(const Job& job, int side, i64 first, i64 count, i64 shift,
                               Shared<T>& shared, Body body) {
  const View& view = side ? job.right : job.left;
  for_stretches(first, count, kSharedBits, [&](const Stretch& at) {
    transform_into(shared, at.bits, [&](int offset) {
      Packet<T> row{};
      const i64 index = at.origin + offset;
      if (index < at.first || index >= at.end) return row;
      const Place feature = place_of(view, view.features, index + shift);
      const T sign = is_negated(side ? job.map.column_signs : job.map.row_signs, index) ? -1 : 1;
#pragma unroll
      for (int lane = 0; lane < Packet<T>::kSize; ++lane) {
        if (shared.weights[lane] == 0) continue;
        row.at[lane] = sign * element<T>(view, shared.places[side][lane], feature);
        if (side) row.at[lane] *= shared.weights[lane];
        if (job.scale.data) {
          row.at[lane] *=
              static_cast<T>(reduce::scale_at(job.scale, shared.rows[lane] * count + index));
        }
      }
      return row;
    });
    body(at);
  });
}

template <class T>
GRADVAR_DEVICE void sketch_factors(const Parameters& given) {
  constexpr int kLanes = Packet<T>::kSize;
  auto& shared = GRADVAR_SHARED(Shared<T>);
  const Job& job = given.job;
  const Share share(given);
  const i64 depth = product::depth_of(job.pieces, share.unit, job.right.positions.length);
  const i64 length = round_up(ceil_div(depth, given.parts), kLanes);
  const i64 end = lesser(depth, (share.part + 1) * length);
  T sums[kDrawsPerThread] = {};
  for (i64 position = share.part * length; position < end; position += kLanes) {
    if (threadIdx.x < kLanes) locate(job, share.unit, position + threadIdx.x, end, shared);
    __syncthreads();
    for (i64 group = 0; group * job.group_rows < job.count; ++group) {
      Packet<T> lefts[kDrawsPerThread] = {};
      if (job.source == Source::kLookup) {
#pragma unroll
        for (int lane = 0; lane < kLanes; ++lane) {
          const u64 index = (job.first + shared.rows[lane]) << job.map.column_bits;
#pragma unroll
          for (int d = 0; d < kDrawsPerThread; ++d) {
            lefts[d].at[lane] = has_odd_bits(share.draws[d] & index) ? -1 : 1;
          }
        }
      } else {
        const i64 first = job.first + group * job.group_rows;
        for_tables(job, 0, first, job.group_rows, -job.first, shared, [&](const Stretch& rows) {
#pragma unroll
          for (int d = 0; d < kDrawsPerThread; ++d) {
            const Packet<T> left = picked(shared, rows, job.map.column_bits, share.draws[d]);
            GRADVAR_UNROLL_HOT
            for (int lane = 0; lane < kLanes; ++lane) lefts[d].at[lane] += left.at[lane];
          }
        });
      }
      const i64 width = job.map.columns;
      for_tables(job, 1, 0, width, group * width, shared, [&](const Stretch& columns) {
#pragma unroll
        for (int d = 0; d < kDrawsPerThread; ++d) {
          const Packet<T> right = picked(shared, columns, 0, share.draws[d]);
          GRADVAR_UNROLL_HOT
          for (int lane = 0; lane < kLanes; ++lane) sums[d] += lefts[d].at[lane] * right.at[lane];
        }
      });
    }
  }
#pragma unroll
  for (int d = 0; d < kDrawsPerThread; ++d) share.put(given, share.unit, d, sums[d]);
}

template <class T>
GRADVAR_DEVICE void sketch_entries(const Parameters& given) {
  constexpr int kLanes = Packet<T>::kSize;
  auto& shared = GRADVAR_SHARED(Shared<T>);
  const Job& job = given.job;
  const Map& map = job.map;
  const Share share(given);
  const i64 first_sample = share.unit * kLanes;
  const Runs runs = runs_of(job, kSharedBits);
  const int bits = run_bits(padded_index(map, job.first + job.count - 1) + 1, kSharedBits);
  Packet<T> sums[kDrawsPerThread] = {};
  for (i64 run = runs.first + share.part; run < runs.first + runs.count; run += given.parts) {
    const Stretch stretch{run << kSharedBits, 0, 0, bits};
    transform_into(shared, bits, [&](int offset) {
      Packet<T> row{};
      const i64 index = stretch.origin + offset, r = index >> map.column_bits;
      const i64 c = index - (r << map.column_bits), entry = r * map.columns + c - job.first;
      if (c >= map.columns || entry < 0 || entry >= job.count) return row;
      const T sign = is_negated(map.row_signs, r) != is_negated(map.column_signs, c) ? -1 : 1;
      const char* first = address_of(job.right, first_sample, 0, entry);
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        if (first_sample + lane >= job.samples) continue;
        row.at[lane] = sign * read_as<T>(first + lane * job.right.sample_stride, job.right.dtype);
      }
      return row;
    });
#pragma unroll
    for (int d = 0; d < kDrawsPerThread; ++d) {
      const Packet<T> row = picked(shared, stretch, 0, share.draws[d]);
      GRADVAR_UNROLL_HOT
      for (int lane = 0; lane < kLanes; ++lane) sums[d].at[lane] += row.at[lane];
    }
  }
#pragma unroll
  for (int d = 0; d < kDrawsPerThread; ++d) {
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      share.put(given, first_sample + lane, d, sums[d].at[lane]);
    }
  }
}

GRADVAR_KERNEL(sketch_factors_f32, Parameters, kThreads, 1, sketch_factors<float>)
GRADVAR_KERNEL(sketch_factors_f64, Parameters, kThreads, 1, sketch_factors<double>)
GRADVAR_KERNEL(sketch_entries_f32, Parameters, kThreads, 1, sketch_entries<float>)
GRADVAR_KERNEL(sketch_entries_f64, Parameters, kThreads, 1, sketch_entries<double>)

}  // namespace gradvar::sketch
