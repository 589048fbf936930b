// The fused sweep of one hidden ReLU layer.
//
// A point's index is, from the low bits up: thread, register, tile. A pre-activation is
// low[thread] + high[register], so a unit costs a thread one global load, a few shared broadcasts,
// and six instructions per point: subtract, compare, three predicated accumulations, and a minimum
// that watches for a unit in doubt. Points in doubt go to cuda_sweep_redo.cuh.
#pragma once

#include "ops/parity/cuda_sweep_redo.cuh"

namespace gradvar::parity {

template <class T>
GRADVAR_DEVICE void fill_tables(const SweepParameters& job) {
  const Network& net = job.network;
  const int d = net.widths[0], units = net.widths[1], unit = blockIdx.x, thread = threadIdx.x;
  const T* weights = static_cast<const T*>(net.weights[0]) + static_cast<i64>(unit) * d;
  if (thread == 0) {
    const Unit<T> own = first_layer_unit<T>(net, unit);
    const Doubt doubt = doubt_of<double, T>(own);
    job.doubts[unit] = doubt.lowering;
    job.doubts[units + unit] = doubt.window;
    job.doubts[2 * units + unit] = fill_cuts(job, own, unit, doubt.reach);
  }
  __syncthreads();  // the lowering is written
  static_cast<T*>(job.low)[grid_thread()] = static_cast<T>(
      partial_input(weights, net.encoding, job.cube.corner + thread, 0, lesser(d, kThreadBits)) -
      job.doubts[unit]);
  if (thread < d) job.columns[thread * units + unit] = weights[thread];
}

template <class T>
GRADVAR_DEVICE void fill_row(const SweepParameters& job, u64 tile_corner, int unit, T* row) {
  constexpr int kBits = kRegisterBits<T>, kPoints = 1 << kBits, kSize = Packet<T>::kSize;
  const Network& net = job.network;
  const int d = net.widths[0], units = net.widths[1];
  double top = static_cast<const T*>(net.biases[0])[unit];
  for (int i = kThreadBits + kBits; i < d; ++i) {
    top += input_value(net.encoding, tile_corner >> i & 1) * job.columns[i * units + unit];
  }
  double middle[kBits];
#pragma unroll
  for (int i = 0; i < kBits; ++i) {
    middle[i] = kThreadBits + i < d ? job.columns[(kThreadBits + i) * units + unit] : 0;
  }
#pragma unroll 1
  for (int first = 0; first < kPoints; first += kSize) {
    Packet<T> cuts;
#pragma unroll
    for (int k = 0; k < kSize; ++k) {
      const int bits = static_cast<int>(tile_corner >> kThreadBits) | (first + k);
      double value = top;
#pragma unroll
      for (int i = 0; i < kBits; ++i) value += input_value(net.encoding, bits >> i & 1) * middle[i];
      cuts.at[k] = static_cast<T>(0 - value);
    }
    *reinterpret_cast<Packet<T>*>(row + first) = cuts;
  }
  const T weight = static_cast<const T*>(net.weights[1])[unit];
  row[kPoints] = weight;
  row[kPoints + 1] = weight * weight;
  row[kPoints + 2] = static_cast<T>(job.doubts[units + unit]);
}

// The lesser, where y is not negative: as unsigned integers, those are in order and come first.
GRADVAR_DEVICE float nearest_inactive(float nearest, float y) {
  return bit_cast<float>(lesser(bit_cast<unsigned>(nearest), bit_cast<unsigned>(y)));
}

GRADVAR_DEVICE double nearest_inactive(double nearest, double y) {
  return bit_cast<double>(lesser(bit_cast<u64>(nearest), bit_cast<u64>(y)));
}

template <class T, bool NeedsOutput>
GRADVAR_DEVICE void sweep(const SweepParameters& job) {
  constexpr int kPoints = 1 << kRegisterBits<T>, kTile = kThreads * kPoints;
  auto& shared = GRADVAR_SHARED(SweepShared<T>);
  const Network& net = job.network;
  const int d = net.widths[0], units = net.widths[1], thread = threadIdx.x;
  const i64 count = 1LL << job.cube.bits;
  Sums sums{0, 0};

  for (i64 tile = static_cast<i64>(blockIdx.x) * kTile; tile < count;
       tile += static_cast<i64>(gridDim.x) * kTile) {
    const u64 corner = job.cube.corner + tile;
    const int ones = __popcll(corner + thread);
    bool is_doubted = false;
    T output[kPoints];
    double norm[kPoints];
#pragma unroll
    for (int k = 0; k < kPoints; ++k) {
      output[k] = *static_cast<const T*>(net.biases[1]);
      norm[k] = 1;
    }

    for (int first = 0; first < units; first += kThreads) {
      const int chunk = lesser(kThreads, units - first);
      __syncthreads();  // the previous rows are still being read
      if (thread < chunk) fill_row(job, corner, first + thread, shared.rows[thread]);
      __syncthreads();  // the rows are written

      const T* low = static_cast<const T*>(job.low) + static_cast<i64>(first) * kThreads + thread;
      T squares[kPoints] = {}, gates[kPoints] = {};
      T next = *low;
#pragma unroll 2
      for (int unit = 0; unit < chunk; ++unit) {
        // Loaded one unit ahead to hide L2's latency; the table has a spare row at its end.
        const T mine = next;
        next = low[(unit + 1) * kThreads];
        T row[SweepShared<T>::kRow];
        load_packets(row, shared.rows[unit]);
        T nearest = static_cast<T>(infinity());
#pragma unroll
        for (int k = 0; k < kPoints; ++k) {
          const T y = row[k] - mine;
          if (y < 0) {
            if (NeedsOutput) output[k] -= row[kPoints] * y;
            squares[k] += y * y;
            gates[k] += row[kPoints + 1];
          }
          nearest = nearest_inactive(nearest, y);
        }
        is_doubted |= nearest <= row[kPoints + 2];
      }
#pragma unroll
      for (int k = 0; k < kPoints; ++k) {
        norm[k] += squares[k] + gates[k] * input_factor(net.encoding, d, ones + __popc(k));
      }
    }

    const double error = NeedsOutput ? output_error<T>(net, units + 4) : 0;
    unsigned doubted = 0;
#pragma unroll
    for (int k = 0; k < kPoints; ++k) {
      const int offset = k * kThreads + thread;
      if (tile + offset >= count) continue;
      double p = output[k];
      if (is_doubted || (NeedsOutput && !settle_output(net, p, error))) {
        doubted |= 1 << k;
        continue;
      }
      sums.norm += norm[k];
      if (corner + offset != 0) sums.signal += slope_squared(net.loss, p) * norm[k];
    }
#pragma unroll 1
    for (int k = 0; k < kPoints; k += kRedone) {
      redo<T, NeedsOutput>(job, corner + k * kThreads, (doubted >> k) % (1 << kRedone), sums);
    }
  }

  sums = {block_sum(sums.signal, shared.scratch), block_sum(sums.norm, shared.scratch)};
  if (thread == 0) job.partial[blockIdx.x] = sums;
}

}  // namespace gradvar::parity
