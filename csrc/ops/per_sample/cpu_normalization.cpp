// Both of a normalisation's gradients, from one read of its input and its output's gradient.
#include "cpu/read.h"
#include "ops/per_sample/cpu.h"

namespace gradvar::GRADVAR_ISA {
namespace {

using per_sample::Normalization, product::kRunWidth;

// One position's run of both factors, as adjacent elements of one type.
struct Row {
  const char *gradients, *inputs;
  double mean, inverse_deviation;
};

template <class In, int Count>
GRADVAR_INLINE void add_rows(const Row* rows, i64 width, double* weight, double* bias) {
  const auto add = [&](i64 i, auto read) __attribute__((always_inline)) {
    using Value = decltype(read(rows->inputs));
    Value own_weight = load_as<Value>(weight + i), own_bias = load_as<Value>(bias + i);
    GRADVAR_UNROLL for (int r = 0; r < Count; ++r) {
      const Value gradient = read(rows[r].gradients + i * sizeof(In));
      own_weight += gradient * ((read(rows[r].inputs + i * sizeof(In)) - rows[r].mean) *
                                rows[r].inverse_deviation);
      own_bias += gradient;
    }
    store(weight + i, own_weight), store(bias + i, own_bias);
  };
  i64 i = 0;
  for (; i + kLanes<double> <= width; i += kLanes<double>)
    add(i, [](const char* from) { return load_converted<double, In>(from); });
  for (; i < width; ++i)
    add(i, [](const char* from) -> double { return value_of(raw_at<In>(from)); });
}

GRADVAR_INLINE Row row_at(const Normalization& job, i64 piece, i64 position, i64 first) {
  return {address_of(job.grad_outputs, piece, position, first),
          address_of(job.inputs, piece, position, first),
          job.mean.data ? value_at(job.mean, piece, position, 0) : 0,
          value_at(job.inverse_deviation, piece, position, 0)};
}

template <class In>
void add_in_place(const Normalization& job, i64 piece, Range run, double* weight, double* bias) {
  constexpr int kAtOnce = 4;
  const i64 length = job.inputs.positions.length;
  for (i64 position = 0, count; position < length; position += count) {
    count = length - position < kAtOnce ? 1 : kAtOnce;
    Row rows[kAtOnce];
    for (int r = 0; r < count; ++r) rows[r] = row_at(job, piece, position + r, run.first);
    count == 1 ? add_rows<In, 1>(rows, run.count, weight, bias)
               : add_rows<In, kAtOnce>(rows, run.count, weight, bias);
  }
}

void add_converted(const Normalization& job, i64 piece, Range run, double* weight, double* bias) {
  alignas(64) double gradients[kRunWidth], inputs[kRunWidth];
  for (i64 position = 0; position < job.inputs.positions.length; ++position) {
    read_features(job.grad_outputs, piece, position, run, gradients);
    read_features(job.inputs, piece, position, run, inputs);
    Row row = row_at(job, piece, position, 0);
    row.gradients = reinterpret_cast<char*>(gradients),
    row.inputs = reinterpret_cast<char*>(inputs);
    add_rows<double, 1>(&row, run.count, weight, bias);
  }
}

}  // namespace

void normalization_runs(const Normalization& job, i64 first, i64 end) {
  const View &gradients = job.grad_outputs, &inputs = job.inputs;
  const i64 width = inputs.features.length, runs = ceil_div(width, kRunWidth);
  const bool is_in_place = gradients.dtype == inputs.dtype &&
                           is_contiguous(gradients, gradients.features) &&
                           is_contiguous(inputs, inputs.features);
  const auto add =
      is_in_place
          ? with_storage(inputs.dtype, [](auto type) { return &add_in_place<decltype(type)>; })
          : add_converted;
  for (i64 item = first; item < end; ++item) {
    const i64 sample = item / runs, column = item % runs * kRunWidth;
    const Range run{column, lesser(kRunWidth, width - column)};
    alignas(64) double weight[kRunWidth], bias[kRunWidth];
    clear(weight, run.count), clear(bias, run.count);
    for (i64 slot = first_slot(job.pieces, sample); slot < first_slot(job.pieces, sample + 1);
         ++slot) {
      add(job, piece_at(job.pieces, slot), run, weight, bias);
    }
    for (i64 i = 0; i < run.count; ++i)
      put_sums(job, sample * width + column + i, weight[i], bias[i]);
  }
}

}  // namespace gradvar::GRADVAR_ISA
