#include "core/status.h"
#include "runtime/launcher.h"

namespace gradvar {
namespace {

[[noreturn]] void refuse() {
  fail(GRADVAR_DEVICE_ERROR,
       "gradvar was built without nvcc%s; rebuild it with nvcc 12 or later on the PATH",
       GRADVAR_NVCC_FAULT);
}

}  // namespace

int native_multiprocessors(int) { refuse(); }
int native_architecture(int) { refuse(); }
void native_launch(const gradvar_launch&, int, void*) { refuse(); }

}  // namespace gradvar

gradvar_status gradvar_internal_check_launcher() { return gradvar::guarded(gradvar::refuse); }
