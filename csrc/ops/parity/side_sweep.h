// The tables and the threading of the CPU's hinge sweep; cpu_sweep.cpp has its kernel.
#pragma once

#include "ops/parity/cpu.h"
#include "runtime/call.h"

namespace gradvar::parity {

template <class T>
class SideSweep {
 public:
  // Reserves the workspace. The subcube has at least kLeastSweepBits bits.
  SideSweep(Call& call, const Network& net, Subcube cube);

  // The sum of |g|^2 over the points, corner aside, with |p| < 1 if `inside`, and the rest if not.
  // `done` is the part of the call's progress that comes before.
  double norms(bool inside, double done);

 private:
  void fill_tables();
  void fill_unit(int unit, int slot);
  void quantise(Chunk& chunk);

  const Network& net_;
  Subcube cube_;
  i64 groups_, tasks_;
  Team team_;
  SweepTables<T> tables_{};
  int* units_by_slot_;  // the order of the tables
  PerThread<double> top_;
  PerThread<T> high_;
  PerThread<int> thresholds_;
  double* task_totals_;
};

}  // namespace gradvar::parity
