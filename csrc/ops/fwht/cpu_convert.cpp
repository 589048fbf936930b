// The 16-bit dtypes are transformed in float32, and rounded once.
#include "cpu/read.h"
#include "ops/fwht/cpu.h"

namespace gradvar::GRADVAR_ISA {

void fwht_widen(const void* from, Dtype dtype, i64 count, float* to) {
  const auto* bytes = static_cast<const char*>(from);
  dtype == Dtype::kFloat16 ? convert<Float16>(bytes, 2, count, to)
                           : convert<Bfloat16>(bytes, 2, count, to);
}

void fwht_narrow(const float* from, i64 count, Dtype dtype, void* to) {
  auto* bits = static_cast<unsigned short*>(to);
  i64 i = 0;
  if (dtype == Dtype::kBfloat16) {
    for (; i < count; ++i) bits[i] = fwht::stored_as(from[i], Bfloat16{}).bits;
    return;
  }
#ifdef __AVX2__
  for (; i + 8 <= count; i += 8) {
    store(bits + i, _mm256_cvtps_ph(load_as<__m256>(from + i), _MM_FROUND_TO_NEAREST_INT));
  }
#endif
  for (; i < count; ++i) bits[i] = fwht::stored_as(from[i], Float16{}).bits;
}

}  // namespace gradvar::GRADVAR_ISA
