// From gradvar_term to Term: all checks of shapes and settings are here.
#include "ops/per_sample/terms.h"

#include <algorithm>
#include <cmath>

#include "ops/per_sample/cpu.h"
#include "ops/per_sample/steps.h"
#include "primitives/product/steps.h"
#include "runtime/each.h"

namespace gradvar::per_sample {
namespace {

constexpr int kMaxTerms = 1 << 16;
constexpr i64 kMaxWindow = 1 << 29;  // so that a window's coordinates add up within an int

std::string shape_text(const gradvar_tensor& tensor) {
  std::string text = "(";
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    text += (axis ? ", " : "") + std::to_string(tensor.shape[axis]);
  }
  return text + (tensor.ndim == 1 ? ",)" : ")");
}

// The tensor's axes whose bits are set, joined wherever their strides allow.
Axes axes_of(const gradvar_tensor& tensor, unsigned mask) {
  Axes axes{0, {}, 1, {}, {}};
  for (int axis = tensor.ndim - 1; axis > 0; --axis) {
    const i64 size = tensor.shape[axis], stride = tensor.strides[axis];
    if (!(mask >> axis & 1) || size == 1) continue;
    axes.length *= size;
    const int last = axes.count - 1;
    if (last >= 0 && stride == axes.size[last] * axes.stride[last]) {
      axes.size[last] *= size;
    } else {
      axes.size[axes.count] = size;
      axes.stride[axes.count++] = stride;
    }
  }
  return axes.count ? axes : one_axis(1, 0);
}

unsigned last_axis(const gradvar_tensor& tensor) { return 1u << (tensor.ndim - 1); }

void require_agreement(const gradvar_term& term, bool ranks_agree, int axes, const char* inputs,
                       const char* rule) {
  GRADVAR_REQUIRE(ranks_agree && std::equal(term.inputs.shape, term.inputs.shape + axes,
                                            term.grad_outputs.shape),
                  "%s has shape %s and grad_outputs %s; they must be %s", inputs,
                  shape_text(term.inputs).c_str(), shape_text(term.grad_outputs).c_str(), rule);
}

Term dense_term(const Call& call, const gradvar_term& term) {
  const gradvar_tensor &inputs = term.inputs, &outputs = term.grad_outputs;
  check_samples(call, inputs, "inputs", 2);
  require_agreement(term, inputs.ndim == outputs.ndim, inputs.ndim - 1, "inputs",
                    "(N, ..., in) and (N, ..., out)");
  const View left = view_of(outputs, last_axis(outputs)),
             right = view_of(inputs, last_axis(inputs));
  return {Kind::kProduct,       left, right, 1, left.features.length, right.features.length,
          left.features.length, -1};
}

Term conv_term(const Call& call, const gradvar_term& term) {
  const gradvar_tensor &inputs = term.inputs, &outputs = term.grad_outputs;
  check_samples(call, inputs, "inputs", 3);
  require_agreement(term, inputs.ndim == outputs.ndim && inputs.ndim <= 5, 1, "inputs",
                    "(N, in, ...) and (N, out, ...), with 1 to 3 spatial axes");
  const i64 channels = inputs.shape[1], rows = outputs.shape[1], groups = term.groups;
  GRADVAR_REQUIRE(groups >= 1 && channels % groups == 0 && rows % groups == 0,
                  "groups is %lld; it must divide the %lld input and %lld output channels", groups,
                  channels, rows);

  View window{static_cast<const char*>(inputs.data),
              Dtype(inputs.dtype),
              true,
              inputs.strides[0],
              {4, {1, 1, 1}, 1, {1, 1, 1, 1}, {}},
              {4, {1, 1, 1}, channels, {1, 1, 1, channels}, {0, 0, 0, inputs.strides[1]}},
              {},
              {1, 1, 1},
              0};
  bool pointwise = true;
  for (int given = 0, spatial = inputs.ndim - 2; given < spatial; ++given) {
    const i64 kernel = term.kernel_size[given], stride = term.stride[given];
    const i64 padding = term.padding[given], dilation = term.dilation[given];
    const i64 extent = inputs.shape[2 + given], size = outputs.shape[2 + given],
              bytes = inputs.strides[2 + given];
    GRADVAR_REQUIRE(kernel >= 1 && stride >= 1 && dilation >= 1 && padding >= 0,
                    "kernel_size, stride and dilation must be at least 1, and padding at least 0");
    const i64 reach = std::max({checked_product(size, stride, "inputs"),
                                checked_product(kernel, dilation, "kernel_size"), extent, padding});
    GRADVAR_REQUIRE(
        reach <= kMaxWindow,
        "a convolution that spans %lld elements along an axis is past the limit of 2^29", reach);
    checked_product(reach, magnitude(bytes), "inputs");
    const int axis = spatial - 1 - given;
    window.positions.size[axis] = size;
    window.positions.step[axis] = static_cast<int>(stride);
    window.positions.stride[axis] = stride * bytes;
    window.positions.length *= size;
    window.features.size[axis] = kernel;
    window.features.step[axis] = static_cast<int>(dilation);
    window.features.stride[axis] = dilation * bytes;
    window.features.length = checked_product(window.features.length, kernel, "kernel_size");
    window.padding[axis] = static_cast<int>(padding);
    window.extent[axis] = static_cast<int>(extent);
    window.origin += padding * bytes;
    pointwise &= kernel == 1 && stride == 1 && padding == 0 && size == extent;
  }
  constexpr unsigned kChannels = 1 << 1;
  return {Kind::kProduct,
          view_of(outputs, kChannels),
          pointwise ? view_of(inputs, kChannels) : window,
          1,
          rows,
          window.features.length / groups,
          rows / groups,
          -1};
}

Term embedding_term(const Call& call, const gradvar_term& term) {
  const gradvar_tensor &indices = term.inputs, &outputs = term.grad_outputs;
  check_samples(call, indices, "indices", 1, true);
  require_agreement(term, indices.ndim + 1 == outputs.ndim, indices.ndim, "indices",
                    "(N, ...) and (N, ..., width)");
  const i64 rows = term.num_embeddings, skipped = term.has_padding_idx ? term.padding_idx : -1;
  GRADVAR_REQUIRE(rows >= 1 && rows < 1LL << 31,
                  "num_embeddings is %lld; it must be from 1 to 2^31 - 1", rows);
  GRADVAR_REQUIRE(!term.has_padding_idx || (skipped >= 0 && skipped < rows),
                  "padding_idx is %lld; it must be from 0 to %lld", skipped, rows - 1);
  const View left = view_of(indices, 0), right = view_of(outputs, last_axis(outputs));
  GRADVAR_REQUIRE(left.positions.length < 1LL << 31,
                  "indices has more than 2^31 - 1 entries per sample");
  for (i64 sample = 0; call.ready() && !call.on_gpu() && sample < indices.shape[0]; ++sample) {
    for (i64 position = 0; position < left.positions.length; ++position) {
      const i64 index = index_at(left, sample, position);
      GRADVAR_REQUIRE(index >= 0 && index < rows,
                      "indices holds %lld; with num_embeddings=%lld each must be from 0 to %lld",
                      index, rows, rows - 1);
    }
  }
  return {Kind::kLookup, left, right, 1, rows, right.features.length, rows, skipped};
}

Term elementwise_term(const Call& call, const gradvar_term& term) {
  const gradvar_tensor& outputs = term.grad_outputs;
  const unsigned axes = term.kind == GRADVAR_ARRAY ? (1u << outputs.ndim) - 2 : term.parameter_axes;
  GRADVAR_REQUIRE(axes % 2 == 0 && axes >> outputs.ndim == 0,
                  "parameter_axes must name axes of grad_outputs other than the first");
  Term checked{Kind::kElementwise, view_of(outputs, axes), {}, 1, 0, 1, 0, -1};
  checked.rows = checked.left.features.length;
  if (term.kind == GRADVAR_SCALE) {
    check_samples(call, term.inputs, "normalized", 1);
    require_agreement(term, term.inputs.ndim == outputs.ndim, outputs.ndim, "normalized",
                      "the same");
    checked.right = view_of(term.inputs, axes);
  }
  return checked;
}

Term checked_term(const Call& call, const gradvar_term& term) {
  check_samples(call, term.grad_outputs, term.kind == GRADVAR_ARRAY ? "grads" : "grad_outputs", 1);
  switch (term.kind) {
    case GRADVAR_DENSE:
      return dense_term(call, term);
    case GRADVAR_CONV:
      return conv_term(call, term);
    case GRADVAR_EMBEDDING:
      return embedding_term(call, term);
    case GRADVAR_ARRAY:
    case GRADVAR_BIAS:
    case GRADVAR_SCALE:
      return elementwise_term(call, term);
  }
  fail(GRADVAR_INVALID_ARGUMENT, "a term's kind is %d; use a constant of gradvar.h", term.kind);
}

Scale checked_scale(const gradvar_term& term) {
  if (!term.scale) return {};
  GRADVAR_REQUIRE(term.scale_dtype == GRADVAR_FLOAT32 || term.scale_dtype == GRADVAR_FLOAT64,
                  "scale_dtype is %d; use GRADVAR_FLOAT32 or GRADVAR_FLOAT64", term.scale_dtype);
  const auto dtype = Dtype(term.scale_dtype);
  return {checked_pointer(term.scale, "scale", item_bytes(dtype)), dtype};
}

product::Pieces checked_pieces(Call& call, const gradvar_term& term) {
  const gradvar_tensor& ids = term.sample_ids;
  const i64 pieces = term.grad_outputs.shape[0], samples = term.num_samples;
  call.check_tensor(ids, "sample_ids", 1, true);
  GRADVAR_REQUIRE(
      ids.ndim == 1 && ids.shape[0] == pieces,
      "sample_ids has shape %s; it needs one entry for each of the %lld rows of grad_outputs",
      shape_text(ids).c_str(), pieces);
  GRADVAR_REQUIRE(samples >= (pieces > 0) && samples < 1LL << 31,
                  "num_samples is %lld; it must be from 1 to 2^31 - 1", samples);
  // A token's key has 31 bits for its row and its position together.
  const i64 per_piece =
      term.kind == GRADVAR_EMBEDDING ? view_of(term.inputs, 0).positions.length : 1;
  GRADVAR_REQUIRE(pieces * per_piece < 1LL << 31,
                  "ragged samples have more than 2^31 - 1 rows or indices; split the batch");
  const View view = view_of(ids, 0);
  for (i64 piece = 0; call.ready() && !call.on_gpu() && piece < pieces; ++piece) {
    const i64 sample = index_at(view, piece, 0);
    GRADVAR_REQUIRE(sample >= 0 && sample < samples,
                    "sample_ids holds %lld; with num_samples=%lld each must be from 0 to %lld",
                    sample, samples, samples - 1);
  }
  return sorted_pieces(call, view, pieces, samples);
}

}  // namespace

View view_of(const gradvar_tensor& tensor, unsigned feature_axes) {
  return {static_cast<const char*>(tensor.data),
          Dtype(tensor.dtype),
          false,
          tensor.strides[0],
          axes_of(tensor, ~feature_axes),
          axes_of(tensor, feature_axes),
          {},
          {},
          0};
}

bool is_double_dtype(int32_t dtype) {
  GRADVAR_REQUIRE(dtype == GRADVAR_FLOAT32 || dtype == GRADVAR_FLOAT64,
                  "dtype is %d; use GRADVAR_FLOAT32 or GRADVAR_FLOAT64", dtype);
  return dtype == GRADVAR_FLOAT64;
}

void check_samples(const Call& call, const gradvar_tensor& tensor, const char* name, int least_axes,
                   bool integers) {
  call.check_tensor(tensor, name, least_axes, integers);
  GRADVAR_REQUIRE(!std::count(tensor.shape + 1, tensor.shape + tensor.ndim, 0),
                  "%s has shape %s; only the first axis may be empty", name,
                  shape_text(tensor).c_str());
}

Gradients checked_gradients(Call& call, const gradvar_term* terms, int count) {
  GRADVAR_REQUIRE(count >= 1 && count <= kMaxTerms, "term_count is %d; it must be from 1 to %d",
                  count, kMaxTerms);
  checked_pointer(terms, "terms");
  Gradients all{{}, 0, 0, 1, false};
  bool is_matrix = false;
  for (int i = 0; i < count; ++i) {
    const gradvar_term& given = checked_struct(terms + i, "terms");
    Term term = checked_term(call, given);
    GRADVAR_REQUIRE(std::isfinite(given.factor), "a term's factor is %g; it must be finite",
                    given.factor);
    if (given.factor != 0) term.factor = given.factor;
    term.allows_tf32 = given.allow_tf32;
    const i64 samples = given.sample_ids.ndim ? given.num_samples : given.grad_outputs.shape[0];
    if (given.sample_ids.ndim) term.pieces = checked_pieces(call, given);
    const i64 parameters = checked_product(term.rows, term.columns, "a gradient");
    checked_product(parameters, samples, "the per-sample gradients");
    const bool both_matrices = is_matrix && term.kind != Kind::kElementwise;
    GRADVAR_REQUIRE(
        i == 0 || (samples == all.samples && parameters == all.parameters() &&
                   (!both_matrices || term.rows == all.rows)),
        "term %d has %lld samples of %lld x %lld, but those before it %lld of %lld x %lld", i,
        samples, term.rows, term.columns, all.samples, all.rows, all.columns);
    if (!is_matrix) all.rows = term.rows, all.columns = term.columns;
    is_matrix |= term.kind != Kind::kElementwise;
    all.samples = samples;
    const Scale scale = checked_scale(given);
    GRADVAR_REQUIRE(i == 0 || (scale.data == all.scale.data && scale.dtype == all.scale.dtype),
                    "term %d has another scale than those before it; give all the same", i);
    all.scale = scale;
    all.is_double |= scale.dtype == Dtype::kFloat64;
    all.is_double |= term.left.dtype == Dtype::kFloat64 || term.right.dtype == Dtype::kFloat64;
    all.terms.push_back(term);
  }
  return all;
}

std::vector<Gradients> checked_parameters(Call& call, const gradvar_term* terms,
                                          const int32_t* term_counts, int count) {
  GRADVAR_REQUIRE(count >= 1, "parameters is %d; it must be at least 1", count);
  checked_pointer(term_counts, "term_counts");
  std::vector<Gradients> parameters;
  for (int i = 0; i < count; terms += term_counts[i++]) {
    parameters.push_back(checked_gradients(call, terms, term_counts[i]));
    GRADVAR_REQUIRE(parameters[i].samples == parameters[0].samples,
                    "parameter %d has %lld samples, but the first has %lld", i,
                    parameters[i].samples, parameters[0].samples);
  }
  return parameters;
}

Gradients Gradients::slice(i64 first, i64 count) const {
  Gradients part = *this;
  part.samples = count;
  for (Term& term : part.terms) {
    if (is_ragged(term.pieces)) {
      term.pieces.starts = advanced(term.pieces.starts, first);
    } else {
      term.left = from_sample(term.left, first);
      term.right = from_sample(term.right, first);
    }
  }
  return part;
}

bool Gradients::has_product() const {
  return std::any_of(terms.begin(), terms.end(),
                     [](const Term& t) { return t.kind == Kind::kProduct; });
}

const Term& Gradients::first_product() const {
  return *std::find_if(terms.begin(), terms.end(),
                       [](const Term& term) { return term.kind == Kind::kProduct; });
}

const Term* Gradients::stored() const {
  const Term* term = only(Kind::kElementwise);
  return term && !is_ragged(term->pieces) && term->positions() == 1 && !term->right.data ? term
                                                                                         : nullptr;
}

const Term* Gradients::rank_one() const {
  const Term* term = only(Kind::kProduct);
  return term && !is_ragged(term->pieces) && term->positions() == 1 && term->group_rows == rows &&
                 !term->right.windowed
             ? term
             : nullptr;
}

template <class T>
void form_into(Call& call, const Gradients& gradients, product::Target target) {
  for (const Term& term : gradients.terms) {
    if (term.kind == Kind::kProduct) {
      product::run<T>(call, term.product(target));
    } else if (term.kind == Kind::kElementwise) {
      product::run<T>(
          call, product::Elementwise{term.left, term.right, term.factor, target, 1, term.pieces});
    } else {
      product::run<T>(call, product::Scatter{term.lookup(), target, 1});
    }
    target.accumulate = true;
  }
  if (!gradients.scale.data) return;
  const i64 width = target.band.rows * target.band.columns;
  const ApplyScale job{
      {}, target.data, kDtype<T>, width, gradients.scale_of(target.band), target.condition};
  if (call.on_gpu()) return for_each(call, job, target.outputs * width);
  for_rows(call, job, target.outputs * width, 1, GRADVAR_DISPATCH(apply_scale<T>));
}

template void form_into<float>(Call&, const Gradients&, product::Target);
template void form_into<double>(Call&, const Gradients&, product::Target);

Chunk::Chunk(const Call& call, const Gradients& gradients, i64 least_samples, i64 item_bytes) {
  const i64 elements = chunk_bytes(call) / item_bytes;
  samples = std::min(gradients.samples, std::max(least_samples, elements / gradients.parameters()));
  const i64 fitting = std::max(1LL, elements / (samples * gradients.columns));
  rows = ceil_div(gradients.rows, ceil_div(gradients.rows, fitting));
  // Whole vectors of rows, for the kernels whose lanes run across them.
  if (rows > 16) rows = std::min(gradients.rows, round_up(rows, 16));
}

}  // namespace gradvar::per_sample
