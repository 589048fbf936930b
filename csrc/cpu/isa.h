// The choice of instruction set. Each ops/*/cpu*.cpp is compiled once per set, with GRADVAR_ISA
// naming the namespace that its code goes into.
#pragma once

namespace gradvar {

enum class Isa { kBaseline, kAvx2, kAvx512 };

// GRADVAR_ISA from the environment, or else the best that this processor runs.
Isa active_isa();

}  // namespace gradvar

// Both are used in namespace gradvar.
#ifdef __x86_64__
#define GRADVAR_PER_ISA(...) \
  namespace baseline {       \
  __VA_ARGS__;               \
  }                          \
  namespace avx2 {           \
  __VA_ARGS__;               \
  }                          \
  namespace avx512 {         \
  __VA_ARGS__;               \
  }
#define GRADVAR_DISPATCH(function)                 \
  (active_isa() == Isa::kAvx512 ? avx512::function \
   : active_isa() == Isa::kAvx2 ? avx2::function   \
                                : baseline::function)
#else
#define GRADVAR_PER_ISA(...) \
  namespace baseline {       \
  __VA_ARGS__;               \
  }
#define GRADVAR_DISPATCH(function) \
  (active_isa() == Isa::kBaseline ? baseline::function : baseline::function)
#endif
