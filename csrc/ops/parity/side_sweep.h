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

  // Guesses from a few scattered points whether most have |p| < 1, and which coordinates move p
  // least. A wrong guess costs time only.
  bool probe();

  // After probe(): the sum of |g|^2 over the points, corner aside, with |p| < 1 if `inside`, and
  // the rest if not. `done` is the part of the call's progress that comes before.
  double norms(bool inside, double done);

 private:
  void fill_tables();
  void fill_unit(int unit, int slot);
  void fill_residues(const Residues& residues, int slot);
  void quantise(Chunk& chunk);
  double pass_norms(u64 corner, bool inside);

  Network net_;  // after probe(), with the subcube's coordinates in order of their effect on p
  Subcube cube_;
  i64 groups_;  // of one pass
  Team team_;
  T* reordered_;
  SweepTables<T> tables_{};
  PerThread<double> top_;
  PerThread<T> cuts_;
  PerThread<Limb> limbs_;
  PerThread<int> thresholds_;
  GroupNorms* group_norms_;
  double* unit_totals_;
  unsigned short* whole_rows_;
  unsigned char* whole_row_ones_;
};

}  // namespace gradvar::parity
