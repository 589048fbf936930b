#include "core/status.h"

#include <cstdarg>
#include <cstdio>

namespace gradvar {
namespace {
thread_local char last_error[512];
}

void set_last_error(const char* message) {
  std::snprintf(last_error, sizeof last_error, "%s", message);
}

void fail(gradvar_status status, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(last_error, sizeof last_error, format, arguments);
  va_end(arguments);
  throw Failure{status};
}

}  // namespace gradvar

int32_t gradvar_abi_version(void) { return GRADVAR_ABI_VERSION; }
const char* gradvar_last_error(void) { return gradvar::last_error; }
