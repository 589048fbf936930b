#include "cpu/read.h"
#include "ops/inner/cpu.h"

namespace gradvar::GRADVAR_ISA {

using namespace inner;

template <class T>
static T inner_product(const T* a, const T* b, i64 count) {
  Vector<T> even{}, odd{};
  i64 i = 0;
  for (; i + 2 * kLanes<T> <= count; i += 2 * kLanes<T>) {
    even += load(a + i) * load(b + i);
    odd += load(a + i + kLanes<T>) * load(b + i + kLanes<T>);
  }
  T total = sum(even + odd);
  for (; i < count; ++i) total += a[i] * b[i];
  return total;
}

template <class T>
void add_gram_rows(const AddGram& job, i64 first, i64 end) {
  const T *a = static_cast<const T*>(job.first.data), *b = static_cast<const T*>(job.second.data);
  double* total = job.total;
  const double factor = job.factor;
  const bool accumulate = job.accumulate;
  for (i64 i = first * job.columns, stop = end * job.columns; i < stop; ++i) {
    total[i] = (accumulate ? total[i] : 0) + factor * a[i] * (b ? b[i] : 1);
  }
}

template <class T>
void gather_rows(const GatherFactor& job, i64 first, i64 end) {
  const View& view = job.factor;
  const i64 width = view.features.length;
  with_storage(view.dtype, [&](auto storage) {
    for (i64 place = first; place < end; ++place) {
      T* row = static_cast<T*>(job.rows.data) + place * width;
      if (job.weights[place] == 1) {
        read_run<decltype(storage)>(view, view.features, start_of(job, place), 0, width, row);
      } else {
        clear(row, width);  // padding, since the CPU has refused bad indices
      }
    }
  });
}

template <class T>
void lookup_pair_rows(const LookupPairs& job, i64 first, i64 end) {
  const i64 width = job.width, columns = job.columns, *a_rows = job.a.rows, *b_rows = job.b.rows;
  const T* b = static_cast<const T*>(job.b.factor.data);
  for (i64 p = first; p < end; ++p) {
    const T* a = static_cast<const T*>(job.a.factor.data) + p * width;
    T* pairs = static_cast<T*>(job.pairs.data) + p * columns;
    if (!a_rows) {
      for (i64 q = 0; q < columns; ++q) pairs[q] = a[b_rows[q]];
    } else if (const i64 row = a_rows[p]; !b_rows) {
      for (i64 q = 0; q < columns; ++q) pairs[q] = b[q * width + row];
    } else {
      clear(pairs, columns);
      for (i64 q = 0; q < columns; ++q) {
        if (b_rows[q] == row) pairs[q] = inner_product(a, b + q * width, width);
      }
    }
  }
}

template <class T>
void add_block_rows(const AddBlocks& job, i64 first, i64 end) {
  constexpr i64 kRun = 512;
  const T *a = static_cast<const T*>(job.first.data), *b = static_cast<const T*>(job.second.data);
  const Owners columns = job.columns;
  const double factor = job.factor;
  for (i64 row = first; row < end; ++row) {
    const i64 last_row = end_of_run(job.rows, row);
    double* total = job.total + owner_at(job.rows, row) * job.stride;
    for (i64 column = 0; last_row > row && column < columns.count; column += kRun) {
      const i64 count = lesser(kRun, columns.count - column);
      double sums[kRun];
      clear(sums, count);
      for (i64 r = row; r < last_row; ++r) {
        const i64 at = r * columns.count + column;
        for (i64 i = 0; i < count; ++i) sums[i] += double{a[at + i]} * (b ? b[at + i] : 1);
      }
      for (i64 i = 0; i < count; ++i) total[owner_at(columns, column + i)] += factor * sums[i];
    }
  }
}

template void add_gram_rows<float>(const AddGram&, i64, i64);
template void add_gram_rows<double>(const AddGram&, i64, i64);
template void gather_rows<float>(const GatherFactor&, i64, i64);
template void gather_rows<double>(const GatherFactor&, i64, i64);
template void lookup_pair_rows<float>(const LookupPairs&, i64, i64);
template void lookup_pair_rows<double>(const LookupPairs&, i64, i64);
template void add_block_rows<float>(const AddBlocks&, i64, i64);
template void add_block_rows<double>(const AddBlocks&, i64, i64);

}  // namespace gradvar::GRADVAR_ISA
