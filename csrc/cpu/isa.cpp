#include "cpu/isa.h"

#include <cstdlib>
#include <cstring>

#include "core/internal.h"
#include "core/status.h"
#include "cpu/threads.h"

namespace gradvar {
namespace {

constexpr const char* kNames[] = {"baseline", "avx2", "avx512"};

// Each set includes those before it. The features match the flags in CMakeLists.txt; every
// processor with AVX2 has F16C too.
int best_isa() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? 2 : 1;
#else
  return 0;
#endif
}

}  // namespace

Isa active_isa() {
  const int best = best_isa();
  const char* wanted = std::getenv("GRADVAR_ISA");
  if (!wanted || !*wanted) return static_cast<Isa>(best);
  for (int isa = 0; isa <= best; ++isa) {
    if (std::strcmp(wanted, kNames[isa]) == 0) return static_cast<Isa>(isa);
  }
  fail(GRADVAR_INVALID_ARGUMENT,
       "GRADVAR_ISA is '%s', but this processor runs only %s%sbaseline; choose one, or unset it",
       wanted, best >= 2 ? "avx512, " : "", best >= 1 ? "avx2, " : "");
}

}  // namespace gradvar

gradvar_status gradvar_internal_cpu(const char** isa, int32_t* threads) {
  return gradvar::guarded([&] {
    *isa = gradvar::kNames[static_cast<int>(gradvar::active_isa())];
    *threads = gradvar::default_threads();
  });
}

const char* gradvar_internal_supported_isa(int32_t index) {
  const int isa = gradvar::best_isa() - index;
  return index >= 0 && isa >= 0 ? gradvar::kNames[isa] : nullptr;
}
