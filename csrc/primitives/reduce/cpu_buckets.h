// Adding to a group's sum on the CPU.
#pragma once

#include "cpu/vector.h"
#include "primitives/reduce/params.h"

namespace gradvar::GRADVAR_ISA {

// Adds factor * values, which belong to the parameters from `first` on, to one group's buckets.
template <class T>
GRADVAR_INLINE void add_to_buckets(double* buckets, i64 first, double factor, const T* values,
                                   i64 count) {
  for (i64 done = 0, length; done < count; done += length) {
    const i64 bucket = (first + done) % reduce::kBuckets;
    length = lesser(count - done, reduce::kBuckets - bucket);
    double* to = buckets + bucket;
    const T* from = values + done;
    Bits<float> parameters = static_cast<unsigned>(first + done) + lane_numbers<unsigned>();
    i64 i = 0;
    for (; i + kLanes<float> <= length; i += kLanes<float>, parameters += kLanes<float>) {
      const Bits<float> signs = reduce::hash_of(parameters) & 0x80000000u;
      Widened wide;
      if constexpr (sizeof(T) == 4) {
        wide = widen_halves(bit_cast<Vector<float>>(load_as<Bits<float>>(from + i) ^ signs));
      } else {
        wide = widen_halves(bit_cast<Vector<float>>(signs | bit_cast<unsigned>(1.0f)));
        wide = {wide.low * load(from + i), wide.high * load(from + i + kLanes<double>)};
      }
      accumulate(to + i, factor * wide.low);
      accumulate(to + i + kLanes<double>, factor * wide.high);
    }
    for (; i < length; ++i) to[i] += reduce::sign_of(first + done + i) * factor * from[i];
  }
}

}  // namespace gradvar::GRADVAR_ISA
