// Failures travel as exceptions inside the library and become status codes at its border.
#pragma once

#include <exception>

#include "gradvar.h"

namespace gradvar {

// The message is already in this thread's gradvar_last_error when one of these is in flight.
struct Failure {
  gradvar_status status;
};

[[noreturn]] __attribute__((format(printf, 2, 3))) void fail(gradvar_status status,
                                                             const char* format, ...);
void set_last_error(const char* message);

#define GRADVAR_REQUIRE(condition, ...) \
  ((condition) ? (void)0 : ::gradvar::fail(GRADVAR_INVALID_ARGUMENT, __VA_ARGS__))

// Checks a pointer to one of the ABI's structs that carry their size.
template <class Struct>
const Struct& checked_struct(const Struct* pointer, const char* name) {
  GRADVAR_REQUIRE(pointer, "%s is NULL", name);
  GRADVAR_REQUIRE(pointer->size == sizeof(Struct),
                  "%s->size is %zu; set it to its sizeof, %zu. If it is set, the program was built "
                  "on another version's gradvar.h: recompile it with this library's",
                  name, pointer->size, sizeof(Struct));
  return *pointer;
}

template <class T>
T* checked_pointer(T* pointer, const char* name, size_t alignment = alignof(T)) {
  GRADVAR_REQUIRE(pointer, "%s is NULL", name);
  GRADVAR_REQUIRE(reinterpret_cast<uintptr_t>(pointer) % alignment == 0,
                  "%s must be aligned to %zu bytes", name, alignment);
  return pointer;
}

template <class Body>
gradvar_status guarded(Body&& body) noexcept {
  try {
    body();
    return GRADVAR_OK;
  } catch (const Failure& failure) {
    return failure.status;
  } catch (const std::exception& error) {
    set_last_error(error.what());
    return GRADVAR_INTERNAL_ERROR;
  }
}

}  // namespace gradvar
