// The functions of cuda/tensor_cores.cuh, with the PTX manual's layouts for ldmatrix and for mma's
// m16n8k16 and m16n8k8. Additions round toward zero, as on cards.
#include "cuda/tensor_cores.cuh"

namespace emulator {

struct MatrixLoad {
  const char* line;
  unsigned* to;
};

template <bool Transposes>
void load_matrices(MatrixLoad* const* lanes) {
  const char* lines[32];
  for (int lane = 0; lane < 32; ++lane) lines[lane] = lanes[lane]->line;
  if (!check_shared_runs(lines)) return;
  for (int lane = 0; lane < 32; ++lane) {
    const int row = lane / 4, column = lane % 4 * 2;
    for (int matrix = 0; matrix < 4; ++matrix) {
      unsigned short pair[2];
      for (int i = 0; i < 2; ++i) {
        const char* const* own = lines + 8 * matrix;
        std::memcpy(pair + i, Transposes ? own[column + i] + 2 * row : own[row] + 2 * (column + i),
                    2);
      }
      std::memcpy(lanes[lane]->to + matrix, pair, 4);
    }
  }
}

float toward_zero(double value) {
  const float nearest = static_cast<float>(value);
  const bool is_farther = isfinite(nearest) && fabs(nearest) > fabs(value);
  return gradvar::bit_cast<float>(gradvar::bit_cast<unsigned>(nearest) - is_farther);
}

struct Fragments {
  const unsigned* a;
  unsigned b[2];
  float* c;
};

// Element i of a lane's registers, as the manual counts a0, a1, ...
template <class In>
double element_of(const unsigned* registers, int i) {
  if constexpr (sizeof(In) == 4) {
    return gradvar::bit_cast<float>(registers[i] & ~0x1fffu);
  } else {
    return gradvar::value_of(In{static_cast<unsigned short>(registers[i / 2] >> i % 2 * 16)});
  }
}

template <class In>
__attribute__((no_sanitize_undefined)) void multiply_add(Fragments* const* lanes) {
  constexpr int kDepth = 32 / sizeof(In);
  double a[16][kDepth], b[kDepth][8];
  for (int lane = 0; lane < 32; ++lane) {
    const int group = lane / 4, thread = lane % 4;
    const Fragments& own = *lanes[lane];
    if constexpr (kDepth == 16) {
      GRADVAR_UNROLL_HOT
      for (int i = 0; i < 8; ++i) {
        const int row = i < 2 || (i >= 4 && i < 6) ? group : group + 8;
        a[row][thread * 2 + i % 2 + (i < 4 ? 0 : 8)] = element_of<In>(own.a, i);
        if (i < 4) b[thread * 2 + i % 2 + (i < 2 ? 0 : 8)][group] = element_of<In>(own.b, i);
      }
    } else {
      GRADVAR_UNROLL_HOT
      for (int i = 0; i < 4; ++i) {
        a[i % 2 ? group + 8 : group][i < 2 ? thread : thread + 4] = element_of<In>(own.a, i);
        if (i < 2) b[i ? thread + 4 : thread][group] = element_of<In>(own.b, i);
      }
    }
  }
  for (int row = 0; row < 16; ++row) {
    double sums[8] = {};
    for (int k = 0; k < kDepth; ++k) {
      GRADVAR_UNROLL_HOT
      for (int column = 0; column < 8; ++column) sums[column] += a[row][k] * b[k][column];
    }
    for (int column = 0; column < 8; ++column) {
      float& c = lanes[row % 8 * 4 + column / 2]->c[row / 8 * 2 + column % 2];
      c = toward_zero(c + sums[column]);
    }
  }
}

}  // namespace emulator

namespace gradvar {

template <bool Transposes>
GRADVAR_DEVICE void load_matrices(unsigned (&to)[4], const char* line) {
  emulator::with_warp(emulator::load_matrices<Transposes>, {line, to});
}

template <class In>
GRADVAR_DEVICE void multiply_add(float (&sums)[4], const unsigned (&left)[4], unsigned first_right,
                                 unsigned second_right) {
  emulator::with_warp(emulator::multiply_add<In>, {left, {first_right, second_right}, sums});
}

GRADVAR_DEVICE unsigned rounded_to_tf32(unsigned bits) {
  return isfinite(bit_cast<float>(bits)) ? (bits + 0x1000) & ~0x1fffu : bits;
}

}  // namespace gradvar
