#include "ops/fwht/run.h"

#include "core/each.h"
#include "ops/fwht/jobs.h"

namespace gradvar::fwht {

template <class T>
void transform_rows(Call& call, T* data, i64 rows, int bits) {
  for (int bit = 0; bit < bits; ++bit)
    for_each(call, Level<T>{data, 1LL << bit}, rows << (bits - 1));
}

template void transform_rows(Call&, float*, i64, int);
template void transform_rows(Call&, double*, i64, int);

}  // namespace gradvar::fwht
