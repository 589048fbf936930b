// The functions of cuda/fragments.cuh. Lanes share the sums in an order that no card uses, so a
// kernel that assumes one gets wrong values. Additions round toward zero, as on cards.
#include "cuda/fragments.cuh"

namespace emulator {

using Operand = double[gradvar::kFragmentSide][16];  // [line][depth]

// A warp's latest operands, which its fragments refer to. A card has registers for fewer.
constexpr unsigned kLiveOperands = 64;
Operand operands[kMaxThreads / 32][kLiveOperands];

unsigned cell_of(int index) { return ((threadIdx.x % 32 * 8 + index) * 77 + 13) % 256; }

// Returns once the whole warp is here.
void check_load(const void* address, size_t stride_bytes, size_t lines, size_t line_bytes) {
  const size_t offset = static_cast<const unsigned char*>(address) - shared_memory;
  if (offset % 32 || stride_bytes % 16) error = "a fragment is misaligned";
  if (offset > shared_bytes || offset + (lines - 1) * stride_bytes + line_bytes > shared_bytes) {
    error = "a fragment lies outside shared memory";
  }
  if (from_lane(offset, 0) != offset) error = "the lanes of a warp load different fragments";
}

float toward_zero(double value) {
  const float nearest = static_cast<float>(value);
  return isfinite(nearest) && fabs(nearest) > fabs(value) ? nextafterf(nearest, 0) : nearest;
}

}  // namespace emulator

namespace gradvar {

template <class In, bool IsLeft, bool AlongDepth>
GRADVAR_DEVICE void load_fragment(OperandFragment<In, IsLeft, AlongDepth>& to, const In* from,
                                  int stride) {
  constexpr int kDepth = kFragmentDepth<In>;
  emulator::check_load(from, stride * sizeof(In), AlongDepth ? kFragmentSide : kDepth,
                       (AlongDepth ? kDepth : kFragmentSide) * sizeof(In));
  to.words[0] = emulator::running->operands++ % emulator::kLiveOperands;
  auto& operand = emulator::operands[threadIdx.x / 32][to.words[0]];
  for (int i = threadIdx.x % 32; i < kFragmentSide * kDepth; i += 32) {
    const int line = i / kDepth, k = i % kDepth;
    const float value = value_of(from[AlongDepth ? line * stride + k : k * stride + line]);
    operand[line][k] = sizeof(In) == 2 ? value : bit_cast<float>(bit_cast<int>(value) & ~0x1fff);
  }
  emulator::from_lane(0, 0);  // every lane's part is there
}

GRADVAR_DEVICE void load_fragment(SumFragment& to, const float* rows) {
  emulator::check_load(rows, 64, kFragmentSide, 64);
  for (int i = 0; i < 8; ++i) to.at[i] = rows[emulator::cell_of(i)];
}

template <class In, bool AlongDepth>
GRADVAR_DEVICE void multiply_add(SumFragment& sums,
                                 const OperandFragment<In, true, AlongDepth>& left,
                                 const OperandFragment<In, false, AlongDepth>& right) {
  const auto& own = emulator::operands[threadIdx.x / 32];
  for (int i = 0; i < 8; ++i) {
    const double* row = own[left.words[0]][emulator::cell_of(i) / 16];
    const double* column = own[right.words[0]][emulator::cell_of(i) % 16];
    double sum = sums.at[i];
    for (int k = 0; k < kFragmentDepth<In>; ++k) sum += row[k] * column[k];
    sums.at[i] = emulator::toward_zero(sum);
  }
}

GRADVAR_DEVICE unsigned rounded_to_tf32(unsigned bits) {
  return isfinite(bit_cast<float>(bits)) ? (bits + 0x1000) & ~0x1fffu : bits;
}

}  // namespace gradvar
