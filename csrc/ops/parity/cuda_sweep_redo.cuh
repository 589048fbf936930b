// The points that the sweep has left in doubt. A warp takes eight points of one of its threads at
// once, and its lanes share the units. The weights are cut into parts with exact sums, so a tie
// costs no more than any other point.
#pragma once

#include "cuda/device.cuh"
#include "ops/parity/exact.h"

namespace gradvar::parity {

constexpr int kRedoneBits = 3, kRedone = 1 << kRedoneBits;

// Returns the sum of the rests.
template <class T>
GRADVAR_DEVICE double fill_cuts(const SweepParameters& job, const Unit<T>& own, int unit,
                                double reach) {
  double rest = 0;
  for (int i = -1; i < own.d; ++i) {
    const Cut cut = cut_of(i < 0 ? own.bias : own.weights[i], reach);
    double* to = job.cuts + 2 * ((i + 1LL) * job.network.widths[1] + unit);
    to[0] = cut.high, to[1] = cut.low, rest += cut.rest;
  }
  return rest;
}

// Adds one unit to the points that differ from `first` in the register's lowest bits.
template <class T>
GRADVAR_DEVICE void add_unit(PointValues (&points)[kRedone], const SweepParameters& job, u64 first,
                             int unit) {
  const Network& net = job.network;
  const int d = net.widths[0], units = net.widths[1];
  const bool has_rest = job.doubts[2 * units + unit] != 0;
  unsigned active = 0;
#pragma unroll 1
  for (int k = 0; has_rest && k < kRedone; ++k) {
    active |= activity_at(first_layer_unit<T>(net, unit), bits_of(first + k * kThreads)).is_active
              << k;
  }
  const auto cut_at = [&](int i) {
    return *reinterpret_cast<const Packet<double>*>(job.cuts + 2 * ((i + 1LL) * units + unit));
  };
  Packet<double> base = cut_at(-1), steps[kRedoneBits] = {};
#pragma unroll 4
  for (int i = 0; i < d; ++i) {
    const double x = input_value(net.encoding, first >> i & 1);
    const Packet<double> cut = cut_at(i);
    base = {{base.at[0] + x * cut.at[0], base.at[1] + x * cut.at[1]}};
  }
  const double rise = input_value(net.encoding, 1) - input_value(net.encoding, 0);
#pragma unroll
  for (int i = 0; i < kRedoneBits; ++i) {
    if (kThreadBits + i < d) steps[i] = cut_at(kThreadBits + i);
  }
  const double head = static_cast<const T*>(net.weights[1])[unit];
#pragma unroll
  for (int k = 0; k < kRedone; ++k) {
    double high = base.at[0], low = base.at[1];
#pragma unroll
    for (int i = 0; i < kRedoneBits; ++i) {
      if (k >> i & 1) high += rise * steps[i].at[0], low += rise * steps[i].at[1];
    }
    const double z = high + low;
    if (!(has_rest ? active >> k & 1 : z > 0)) continue;
    points[k].output += head * z;
    points[k].norm +=
        z * z + head * head * input_factor(net.encoding, d, __popcll(first) + __popc(k));
  }
}

// Every lane gets the output, on its true side.
template <class T>
GRADVAR_DEVICE double on_true_side(const SweepParameters& job, u64 index, double output) {
  const int thread = own_thread();
  const Long exact =
      exact_part<T>(job.network, bits_of(index),
                    job.limbs + (i64{blockIdx.x} * kThreads + thread) * shallow_limbs<T>(),
                    thread % kWarp, kWarp);
  u64 carry = 0;
  for (int k = 0; k < exact.count; ++k, carry >>= 32) {
    carry += static_cast<u64>(warp_sum(exact.limbs[k]));
    exact.limbs[k] = static_cast<Limb>(carry);
  }
  return on_side_of(job.network, output, exact);
}

// For the whole warp. `doubted` has a bit for each of the thread's kRedone points from `corner` on.
template <class T, bool NeedsOutput>
GRADVAR_DEVICE void redo(const SweepParameters& job, u64 corner, unsigned doubted, Sums& sums) {
  const Network& net = job.network;
  const int thread = own_thread(), lane = thread % kWarp;
  for (unsigned owners = __ballot_sync(kAllLanes, doubted); owners; owners &= owners - 1) {
    const int owner = __ffs(owners) - 1;
    const u64 first = corner + (thread - lane + owner);
    PointValues points[kRedone] = {}, own{};
    for (int unit = lane; unit < net.widths[1]; unit += kWarp)
      add_unit<T>(points, job, first, unit);
#pragma unroll
    for (int k = 0; k < kRedone; ++k) {  // lane k takes point k
      const PointValues total{NeedsOutput ? warp_sum(points[k].output) : 0,
                              warp_sum(points[k].norm)};
      if (lane == k) own = total;
    }
    const bool is_wanted = __shfl_sync(kAllLanes, doubted, owner) >> lane & 1;
    double output = *static_cast<const T*>(net.biases[1]) + own.output;
    if constexpr (NeedsOutput) {
      const bool is_near =
          is_wanted && !settle_output(net, output, output_error<double>(net, net.widths[1] + 16));
      for (unsigned near = __ballot_sync(kAllLanes, is_near); near; near &= near - 1) {
        const int k = __ffs(near) - 1;
        const double settled = on_true_side<T>(job, first + k * kThreads, output);
        if (lane == k) output = settled;
      }
    }
    if (!is_wanted) continue;
    sums.norm += 1 + own.norm;
    if (first + lane * kThreads != 0)
      sums.signal += slope_squared(net.loss, output) * (1 + own.norm);
  }
}

}  // namespace gradvar::parity
