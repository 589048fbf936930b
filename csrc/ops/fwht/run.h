// The Walsh-Hadamard transform as a step of other operations.
#pragma once

#include "core/call.h"

namespace gradvar::fwht {

// In place and unnormalised, on contiguous rows of 2^bits elements, for bits from 0 to 30. T is
// float or double. Reserves no workspace.
template <class T>
void transform_rows(Call& call, T* data, i64 rows, int bits);

}  // namespace gradvar::fwht
