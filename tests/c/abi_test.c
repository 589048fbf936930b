/* The C ABI's results on small cases, and its refusals. CI runs it under ASan and UBSan with
 * exactly as much workspace as was asked for, and on aarch64. */
#include <gradvar.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int passed, failed;
static gradvar_context context = {.size = sizeof context};

static void expect(int holds, int line) {
  if (!holds) printf("line %d failed; last error: %s\n", line, gradvar_last_error());
  ++*(holds ? &passed : &failed);
}

#define EXPECT(condition) expect(condition, __LINE__)
#define NEAR(value, wanted) EXPECT(fabs((value) - (wanted)) <= 1e-5 * fabs(wanted))
#define REFUSED(call, word) \
  EXPECT((call) == GRADVAR_INVALID_ARGUMENT && strstr(gradvar_last_error(), word))

/* Sizes the workspace, checks that one byte less is refused, and runs. */
#define RUN(call)                                             \
  do {                                                        \
    size_t bytes = 0;                                         \
    context.required_workspace = &bytes;                      \
    EXPECT((call) == GRADVAR_OK);                             \
    context.required_workspace = NULL;                        \
    context.workspace = malloc(bytes);                        \
    context.workspace_bytes = bytes - 1;                      \
    if (bytes) EXPECT((call) == GRADVAR_WORKSPACE_TOO_SMALL); \
    context.workspace_bytes = bytes;                          \
    EXPECT((call) == GRADVAR_OK);                             \
    free(context.workspace);                                  \
    context.workspace = NULL;                                 \
  } while (0)

/* On the heap and of the exact size, so that a read past the end is seen. */
static gradvar_tensor filled(int ndim, const int64_t* shape) {
  gradvar_tensor tensor = {NULL, GRADVAR_FLOAT32, ndim, {0}, {0}};
  int64_t count = 1;
  for (int axis = ndim - 1; axis >= 0; count *= shape[axis--]) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = 4 * count;
  }
  tensor.data = malloc(4 * count);
  for (int64_t i = 0; i < count; ++i) ((float*)tensor.data)[i] = (float)(rand() % 7 - 2);
  return tensor;
}

/* With a mean of 0 and a deviation of 1, these are the gradients of a SCALE and of a BIAS. */
static void test_normalization(void) {
  const int64_t shape[] = {2, 5, 3}, reduced[] = {2, 5, 1};
  gradvar_term term = {.size = sizeof term, .kind = GRADVAR_SCALE, .parameter_axes = 1 << 2};
  gradvar_tensor ones = filled(3, reduced);
  float weight[6], bias[6], expected[6];
  term.inputs = filled(3, shape);
  term.grad_outputs = filled(3, shape);
  for (int i = 0; i < 10; ++i) ((float*)ones.data)[i] = 1;
  RUN(gradvar_normalization_gradients(&term, NULL, &ones, GRADVAR_FLOAT32, weight, bias, &context));
  RUN(gradvar_materialize(&term, 1, GRADVAR_FLOAT32, expected, &context));
  for (int i = 0; i < 6; ++i) NEAR(weight[i], expected[i]);
  REFUSED(
      gradvar_normalization_gradients(&term, NULL, NULL, GRADVAR_FLOAT32, weight, bias, &context),
      "inverse_deviation is NULL");
  term.kind = GRADVAR_BIAS;
  RUN(gradvar_materialize(&term, 1, GRADVAR_FLOAT32, expected, &context));
  for (int i = 0; i < 6; ++i) NEAR(bias[i], expected[i]);
  REFUSED(
      gradvar_normalization_gradients(&term, NULL, &ones, GRADVAR_FLOAT32, weight, bias, &context),
      "GRADVAR_SCALE");
  free(ones.data), free(term.inputs.data), free(term.grad_outputs.data);
}

/* Every statistic must agree with the materialized gradients. */
static void check_statistics(const gradvar_term* term, int64_t size) {
  const int64_t count = term->sample_ids.ndim ? term->num_samples : term->grad_outputs.shape[0];
  float *all = malloc(4 * count * size), *sum = malloc(4 * size);
  double *norms = malloc(8 * count), noise = 0, last_norm = 0, total = 0;
  gradvar_moments moments = {sizeof moments,
                             size,
                             0,
                             malloc(8 * size),
                             malloc(8 * size),
                             malloc(8 * GRADVAR_GROUP_DOUBLES(size))};
  gradvar_snr snr;
  RUN(gradvar_materialize(term, 1, GRADVAR_FLOAT32, all, &context));
  RUN(gradvar_sum(term, 1, NULL, GRADVAR_FLOAT32, sum, &context));
  RUN(gradvar_squared_norms(term, 1, 0, norms, &context));
  RUN(gradvar_moments_reset(&moments, &context));
  RUN(gradvar_moments_add(&moments, 0, term, 1, NULL, NULL, &context));
  moments.count = count;
  RUN(gradvar_moments_snr(&moments, &snr, &context));
  for (int64_t i = 0; i < count * size; ++i) {
    noise += pow(all[i] - (double)sum[i % size] / count, 2) / (count - 1);
    last_norm += i / size == count - 1 ? pow(all[i], 2) : 0;
    total += i % size == size - 1 ? all[i] : 0;
  }
  NEAR(snr.noise, noise);
  NEAR(norms[count - 1], last_norm);
  NEAR(sum[size - 1], total);

  if (term->kind == GRADVAR_DENSE || term->kind == GRADVAR_CONV) {
    memset(sum, 0, 4 * size);
    memset(norms, 0, 8 * count);
    RUN(gradvar_moments_reset(&moments, &context));
    RUN(gradvar_fused_product(term, sum, norms, &moments, 0, &context));
    moments.count = count;
    RUN(gradvar_moments_snr(&moments, &snr, &context));
    NEAR(snr.noise, noise);
    NEAR(norms[count - 1], last_norm);
    NEAR(sum[size - 1] * (term->factor ? term->factor : 1), total);
    RUN(gradvar_fused_product(term, sum, NULL, NULL, 0, &context));
    NEAR(sum[size - 1] * (term->factor ? term->factor : 1), total);
    REFUSED(gradvar_fused_product(term, NULL, norms, NULL, 0, &context), "batch_sum is NULL");
    REFUSED(gradvar_fused_product(term, sum, norms, &moments, 1, &context), "offset");
  } else {
    REFUSED(gradvar_fused_product(term, sum, norms, NULL, 0, &context), "products");
  }

  gradvar_summary summary;
  RUN(gradvar_moments_summary(&moments, &summary, &context));
  NEAR(summary.snr.noise, noise);
  EXPECT(summary.heavy_tailed == 0);

  gradvar_term scaled = *term;
  float* scale = malloc(4 * size);
  double scaled_norm = 0;
  for (int64_t i = 0; i < size; ++i) {
    scale[i] = (float)(i % 5);
    scaled_norm += pow(scale[i] * all[i], 2);
  }
  scaled.scale = scale;
  REFUSED(gradvar_squared_norms(&scaled, 1, 0, norms, &context), "scale_dtype");
  scaled.scale_dtype = GRADVAR_FLOAT32;
  RUN(gradvar_squared_norms(&scaled, 1, 0, norms, &context));
  NEAR(norms[0], scaled_norm);
  const gradvar_term unlike[] = {scaled, *term};
  REFUSED(gradvar_squared_norms(unlike, 2, 0, norms, &context), "another scale");
  free(scale);

  gradvar_moments twice = {sizeof twice, size, 0, malloc(8 * size), malloc(8 * size), NULL};
  for (; twice.count < 2 * count; twice.count += count) {
    RUN(gradvar_moments_merge(&twice, &moments, &context));
  }
  RUN(gradvar_moments_snr(&twice, &snr, &context));
  NEAR(snr.noise, noise * 2 * (count - 1) / (2 * count - 1));
  REFUSED(gradvar_moments_merge(&moments, &twice, &context), "every array");
  REFUSED(gradvar_moments_summary(&twice, &summary, &context), "groups is NULL");
  REFUSED(gradvar_moments_merge(&twice, &twice, &context), "copy it");
  free(twice.mean);
  free(twice.squared_deviations);
  void* owned[] = {all,
                   sum,
                   norms,
                   moments.mean,
                   moments.squared_deviations,
                   moments.groups,
                   term->inputs.data,
                   term->grad_outputs.data};
  for (int i = 0; i < 8; ++i) free(owned[i]);
}

static void test_layers(void) {
  gradvar_term term = {.size = sizeof term, .kind = GRADVAR_ARRAY};
  term.grad_outputs = filled(2, (int64_t[]){37, 4133});
  check_statistics(&term, 4133);
  term.kind = GRADVAR_DENSE;
  for (int64_t length = 1; length < 200; length *= 13) {
    term.inputs = filled(3, (int64_t[]){19, length, 83});
    term.grad_outputs = filled(3, (int64_t[]){19, length, 71});
    check_statistics(&term, 71 * 83);
  }
  term.kind = GRADVAR_SCALE;
  term.parameter_axes = 1 << 1;
  term.inputs = filled(3, (int64_t[]){5, 7, 33});
  term.grad_outputs = filled(3, (int64_t[]){5, 7, 33});
  check_statistics(&term, 7);

  gradvar_term conv = {.size = sizeof conv,
                       .kind = GRADVAR_CONV,
                       .kernel_size = {3, 2},
                       .stride = {1, 2},
                       .padding = {1, 0},
                       .dilation = {1, 1},
                       .groups = 2};
  conv.inputs = filled(4, (int64_t[]){3, 6, 21, 34});
  conv.grad_outputs = filled(4, (int64_t[]){3, 10, 21, 17});
  check_statistics(&conv, 10 * 3 * 6);

  gradvar_term table = {.size = sizeof table, .kind = GRADVAR_EMBEDDING, .num_embeddings = 5};
  table.inputs = filled(2, (int64_t[]){6, 9});
  table.inputs.dtype = GRADVAR_INT32;
  for (int i = 0; i < 54; ++i) ((int32_t*)table.inputs.data)[i] = rand() % 5;
  table.grad_outputs = filled(3, (int64_t[]){6, 9, 19});
  check_statistics(&table, 5 * 19);

  /* Ragged, with no rows for samples 1 and 3. */
  int32_t owners[] = {4, 0, 2, 4, 4, 0};
  gradvar_term* ragged[] = {&term, &conv, &table};
  const int64_t sizes[] = {71 * 83, 10 * 3 * 6, 5 * 19};
  term.kind = GRADVAR_DENSE;
  term.inputs = filled(2, (int64_t[]){6, 83});
  term.grad_outputs = filled(2, (int64_t[]){6, 71});
  conv.inputs = filled(4, (int64_t[]){6, 6, 5, 8});
  conv.grad_outputs = filled(4, (int64_t[]){6, 10, 5, 4});
  table.inputs = filled(1, (int64_t[]){6});
  table.inputs.dtype = GRADVAR_INT32;
  memcpy(table.inputs.data, owners, sizeof owners);
  table.grad_outputs = filled(2, (int64_t[]){6, 19});
  for (int i = 0; i < 3; ++i) {
    ragged[i]->sample_ids = (gradvar_tensor){owners, GRADVAR_INT32, 1, {6}, {4}};
    ragged[i]->num_samples = 5;
    check_statistics(ragged[i], sizes[i]);
  }
}

static int cancel(void* user, double fraction) { return user == NULL && fraction >= 0; }

static void test_parity(void) {
  enum { D = 12, POINTS = 1 << D };
  gradvar_tensor first = filled(2, (int64_t[]){21, D}), head = filled(1, (int64_t[]){21});
  int64_t widths[] = {D, 21, 1};
  const void *weights[] = {first.data, head.data}, *biases[] = {head.data, head.data};
  gradvar_parity_problem problem = {sizeof problem, GRADVAR_FLOAT32, GRADVAR_RELU,
                                    GRADVAR_HINGE,  GRADVAR_SIGN,    2,
                                    widths,         weights,         biases};
  static uint64_t points[POINTS];
  static double terms[2 * POINTS];
  double result[2], sum = 0;
  for (int i = 0; i < POINTS; ++i) points[i] = i;
  for (; problem.activation <= GRADVAR_GELU; ++problem.activation) {
    RUN(gradvar_parity_variance(&problem, 0, 1, result, &context));
    RUN(gradvar_parity_terms(&problem, points, POINTS, terms, &context));
    sum = 0;
    for (int i = 1; i < POINTS; ++i) sum += terms[2 * i] / POINTS / POINTS;
    NEAR(result[0], sum);
  }
  REFUSED(gradvar_parity_variance(&problem, 0, 1, result, &context), "activation");
  problem.activation = GRADVAR_RELU;

  /* The output's bias has g = 1, so under the square loss its sum is minus that of the
   * coefficients. */
  enum { PARAMETERS = 21 * (D + 1) + 22 };
  int32_t coordinates[] = {3, 11, 0, 7};
  double coefficients[16], sums[2 * PARAMETERS] = {0};
  gradvar_subcubes subcubes = {sizeof subcubes, 2, 2, 2, 0, coordinates, points + 77, coefficients};
  for (int i = 0; i < 16; ++i) coefficients[i] = i;
  problem.loss = GRADVAR_SQUARE;
  for (problem.activation = GRADVAR_TANH; problem.activation >= 0; --problem.activation) {
    RUN(gradvar_parity_gradient(&problem, &subcubes, sums, &context));
  }
  NEAR(sums[PARAMETERS - 1], -2 * 28.0);
  NEAR(sums[2 * PARAMETERS - 1], -2 * 92.0);
  problem.activation = GRADVAR_RELU, problem.loss = GRADVAR_HINGE;
  coordinates[3] = 0;
  REFUSED(gradvar_parity_gradient(&problem, &subcubes, sums, &context), "coordinates[3] is 0");
  coordinates[3] = D;
  REFUSED(gradvar_parity_gradient(&problem, &subcubes, sums, &context), "coordinates[3] is 12");
  subcubes.bits = 9;
  REFUSED(gradvar_parity_gradient(&problem, &subcubes, sums, &context), "bits is 9");
  subcubes.count = 3;
  REFUSED(gradvar_parity_gradient(&problem, &subcubes, sums, &context), "power of two");
  REFUSED(gradvar_parity_gradient(&problem, NULL, sums, &context), "subcubes is NULL");

  gradvar_context cancelling = {.size = sizeof context,
                                .threads = 1,
                                .progress = cancel,
                                .workspace = malloc(1 << 20),
                                .workspace_bytes = 1 << 20};
  EXPECT(gradvar_parity_variance(&problem, 0, 1, result, &cancelling) == GRADVAR_CANCELLED);
  free(cancelling.workspace);

  REFUSED(gradvar_parity_variance(NULL, 0, 1, result, &context), "problem is NULL");
  REFUSED(gradvar_parity_variance(&problem, 0, 1, NULL, &context), "result is NULL");
  REFUSED(gradvar_parity_variance(&problem, 0, 1, result, NULL), "context is NULL");
  REFUSED(gradvar_parity_variance(&problem, 0, 3, result, &context), "power of two");
  REFUSED(gradvar_parity_variance(&problem, -1, 1, result, &context), "shard is -1");
  REFUSED(gradvar_parity_terms(&problem, NULL, 1, terms, &context), "points is NULL");
  REFUSED(gradvar_parity_terms(&problem, points, -1, terms, &context), "count is -1");
  REFUSED(gradvar_parity_terms(&problem, points, INT64_MAX, terms, &context), "overflows");
  biases[1] = NULL;
  REFUSED(gradvar_parity_variance(&problem, 0, 1, result, &context), "biases is NULL");
  widths[1] = INT64_MIN;
  REFUSED(gradvar_parity_variance(&problem, 0, 1, result, &context), "widths[1]");
  free(first.data);
  free(head.data);
}

/* Each column's first and last sums, against the definition. */
static void check_fwht(int64_t length, int64_t width, int transposed) {
  gradvar_tensor x = filled(2, (int64_t[]){length, width}), out = filled(2, x.shape);
  const float *values = x.data, *sums = out.data;
  int wrong = 0;
  if (transposed) out.strides[0] = 4, out.strides[1] = 4 * length;
  RUN(gradvar_fwht(&x, 0, 0.5, &out, &context));
  for (int64_t column = 0; column < width; ++column) {
    for (int64_t v = 0; v < length; v += length - 1) {
      double sum = 0;
      for (int64_t u = 0; u < length; ++u) {
        sum += (__builtin_parityll(u & v) ? -0.5 : 0.5) * values[u * width + column];
      }
      wrong += sums[(v * out.strides[0] + column * out.strides[1]) / 4] != sum;
    }
  }
  EXPECT(wrong == 0);
  free(x.data);
  free(out.data);
}

static void test_fwht(void) {
  for (int64_t length = 2; length <= 1 << 17; length *= 16) {
    check_fwht(length, 1, 0);
    check_fwht(length, 7, 0);
    check_fwht(length, 7, 1);
  }
  uint16_t halves[] = {0x3c00, 0x4000, 0x4200, 0x4400}; /* 1, 2, 3, 4 */
  const gradvar_tensor good = {halves, GRADVAR_FLOAT16, 1, {4}, {2}};
  gradvar_tensor bad;
  RUN(gradvar_fwht(&good, 0, 1, &good, &context));
#define BAD_TENSOR(change, x, out, word) \
  bad = good, change;                    \
  REFUSED(gradvar_fwht(&x, 0, 1, &out, &context), word)
  BAD_TENSOR(bad.shape[0] = 3, bad, bad, "power of two");
  BAD_TENSOR(bad.shape[0] = 0, bad, bad, "power of two");
  BAD_TENSOR(bad.shape[0] = 1LL << 31, bad, bad, "2^30");
  BAD_TENSOR(bad.shape[0] = -4, bad, bad, "negative");
  BAD_TENSOR(bad.shape[0] = 2, good, bad, "shape");
  BAD_TENSOR(bad.dtype = GRADVAR_BFLOAT16, good, bad, "dtype");
  BAD_TENSOR(bad.dtype = GRADVAR_INT32, bad, bad, "floating-point");
  BAD_TENSOR(bad.ndim = 9, bad, bad, "axes");
  BAD_TENSOR(bad.data = NULL, good, bad, "out is NULL");
  BAD_TENSOR(bad.strides[0] = 0, good, bad, "share memory");
  BAD_TENSOR(bad.strides[0] = INT64_MIN, bad, good, "stride");
  BAD_TENSOR(bad.strides[0] = INT64_MAX, bad, good, "overflows");
  REFUSED(gradvar_fwht(NULL, 0, 1, &good, &context), "x is NULL");
  REFUSED(gradvar_fwht(&good, -1, 1, &good, &context), "axis is -1");
  REFUSED(gradvar_fwht(&good, 0, NAN, &good, &context), "scale");
  /* 10, -2, -4, 0, which no refused call has touched. */
  EXPECT(halves[0] == 0x4900 && halves[1] == 0xc000 && halves[2] == 0xc400 && halves[3] == 0);
}

static void test_refusals(void) {
  float samples[] = {1, 3};
  double out[2], deviations[1];
  gradvar_snr snr;
  const gradvar_tensor column = {samples, GRADVAR_FLOAT32, 3, {2, 1, 1}, {4, 4, 4}};
  const gradvar_term good = {.size = sizeof good,
                             .kind = GRADVAR_CONV,
                             .inputs = column,
                             .grad_outputs = column,
                             .kernel_size = {1},
                             .stride = {1},
                             .dilation = {1},
                             .groups = 1};
  gradvar_term term;
  RUN(gradvar_squared_norms(&good, 1, 0, out, &context));
  EXPECT(out[0] == 1 && out[1] == 81);
#define BAD_TERM(change, word) \
  term = good, change;         \
  REFUSED(gradvar_squared_norms(&term, 1, 0, out, &context), word)
  BAD_TERM(term.size = 0, "size");
  BAD_TERM(term.kind = 99, "kind");
  BAD_TERM(term.factor = NAN, "factor");
  BAD_TERM(term.inputs.data = NULL, "inputs is NULL");
  BAD_TERM(term.inputs.dtype = 0, "floating-point");
  BAD_TERM(term.grad_outputs.ndim = -1, "axes");
  BAD_TERM(term.grad_outputs.ndim = 99, "axes");
  BAD_TERM(term.inputs.shape[0] = -2, "negative");
  BAD_TERM(term.inputs.shape[1] = INT64_MAX, "overflows");
  BAD_TERM(term.inputs.strides[0] = INT64_MIN, "stride");
  BAD_TERM(term.inputs.strides[0] = INT64_MAX, "overflows");
  BAD_TERM(term.sample_ids = column, "sample_ids must hold int32");
  BAD_TERM((term.sample_ids = (gradvar_tensor){samples, GRADVAR_INT32, 1, {1}, {4}}),
           "each of the 2");
  BAD_TERM((term.sample_ids = (gradvar_tensor){samples, GRADVAR_INT32, 1, {2}, {4}}),
           "num_samples is 0");
  BAD_TERM(term.groups = 0, "groups");
  BAD_TERM(term.stride[0] = 0, "stride");
  BAD_TERM(term.kernel_size[0] = INT64_MAX, "overflows");
  BAD_TERM(term.padding[0] = INT64_MAX, "limit");
  BAD_TERM((term.kind = GRADVAR_BIAS, term.parameter_axes = 1), "parameter_axes");
  REFUSED(gradvar_squared_norms(NULL, 1, 0, out, &context), "terms is NULL");
  REFUSED(gradvar_squared_norms(&good, -1, 0, out, &context), "term_count");
  REFUSED(gradvar_squared_norms(&good, 1, 0, NULL, &context), "norms is NULL");
  REFUSED(gradvar_materialize(&good, 1, GRADVAR_FLOAT16, out, &context), "dtype");
  REFUSED(gradvar_materialize(&good, 1, GRADVAR_FLOAT64, (char*)out + 1, &context), "aligned");
  REFUSED(gradvar_sum(&good, 1, NULL, GRADVAR_FLOAT64, NULL, &context), "sum is NULL");

  gradvar_moments moments = {sizeof moments, 1, 0, out, deviations, NULL};
  REFUSED(gradvar_moments_add(&moments, 1, &good, 1, NULL, NULL, &context), "offset");
  REFUSED(gradvar_moments_add(&moments, INT64_MAX, &good, 1, NULL, NULL, &context), "offset");
  REFUSED(gradvar_moments_snr(&moments, &snr, &context), "at least 2");
  REFUSED(gradvar_moments_reset(NULL, &context), "moments is NULL");
  moments.parameters = INT64_MAX;
  REFUSED(gradvar_moments_reset(&moments, &context), "overflows");
  REFUSED(gradvar_snr_from_totals(2, 4, 2, NULL), "result is NULL");
  EXPECT(gradvar_snr_from_totals(2, 4, 2, &snr) == GRADVAR_OK && snr.signal == 3 && snr.noise == 2);
  context.threads = -1;
  REFUSED(gradvar_squared_norms(&good, 1, 0, out, &context), "threads");
}

/* A dense layer must give what its materialized gradients give. Few samples go by pairs. */
static void check_targets(int64_t count) {
  const gradvar_term dense = {.size = sizeof dense,
                              .kind = GRADVAR_DENSE,
                              .inputs = filled(2, (int64_t[]){count, 5}),
                              .grad_outputs = filled(2, (int64_t[]){count, 3})};
  const gradvar_term stored = {.size = sizeof stored,
                               .grad_outputs = filled(2, (int64_t[]){count, 15})};
  gradvar_tensor slopes = filled(2, (int64_t[]){7, count});
  const int32_t one = 1;
  gradvar_estimate factored, formed;
  RUN(gradvar_materialize(&dense, 1, GRADVAR_FLOAT32, stored.grad_outputs.data, &context));
  RUN(gradvar_target_variance(&dense, &one, 1, &slopes, GRADVAR_FLOAT32, &factored, &context));
  RUN(gradvar_target_variance(&stored, &one, 1, &slopes, GRADVAR_FLOAT64, &formed, &context));
  NEAR(factored.plugin, formed.plugin);
  NEAR(factored.standard_error, formed.standard_error);
  EXPECT(fabs(factored.value - formed.value) < 1e-5 * formed.plugin);

  REFUSED(gradvar_target_variance(&dense, &one, 1, &slopes, 0, &formed, &context), "dtype");
  REFUSED(gradvar_target_variance(&dense, NULL, 1, &slopes, GRADVAR_FLOAT32, &formed, &context),
          "term_counts is NULL");
  --slopes.shape[1];
  REFUSED(gradvar_target_variance(&dense, &one, 1, &slopes, GRADVAR_FLOAT32, &formed, &context),
          "slopes must have shape");
  free(dense.inputs.data);
  free(dense.grad_outputs.data);
  free(stored.grad_outputs.data);
  free(slopes.data);
}

/* Those of two terms, and those of their formed gradients, negated and given in two parts, cancel.
 */
static void check_sketches(const gradvar_term* terms, float* formed, int64_t samples, int64_t rows,
                           int64_t columns) {
  enum { kSize = 21, kCut = 1001 };
  const int64_t shape[] = {rows, columns}, entries = rows * columns;
  const int32_t tied = 2, each[] = {1, 1};
  gradvar_leaf leaves[] = {{sizeof *leaves, "w", 2, shape, 0},
                           {sizeof *leaves, "w", 2, shape, kCut}};
  gradvar_term parts[2];
  for (int i = 0; i < 2; ++i) {
    const int64_t count = i ? entries - kCut : kCut;
    parts[i] = (gradvar_term){
        .size = sizeof *parts,
        .grad_outputs = {formed + i * kCut, GRADVAR_FLOAT32, 2, {samples, count}, {4 * entries, 4}},
        .factor = -1};
  }
  float* sketches = malloc(samples * kSize * sizeof *sketches);
  double before = 0, after = 0;
  RUN(gradvar_sketch(terms, &tied, leaves, 1, kSize, 7, 0, sketches, &context));
  for (int i = 0; i < samples * kSize; ++i) before += fabs(sketches[i]);
  RUN(gradvar_sketch(parts, each, leaves, 2, kSize, 7, 1, sketches, &context));
  for (int i = 0; i < samples * kSize; ++i) after += fabs(sketches[i]);
  EXPECT(after < 1e-5 * before);

  REFUSED(gradvar_sketch(terms, &tied, leaves, 1, 0, 7, 0, sketches, &context), "size is 0");
  REFUSED(gradvar_sketch(terms, &tied, leaves + 1, 1, kSize, 7, 0, sketches, &context), "offset");
  leaves[0].name = NULL;
  REFUSED(gradvar_sketch(terms, &tied, leaves, 1, kSize, 7, 0, sketches, &context), "name is NULL");
  free(sketches);
}

/* A tied parameter and a bias, against their formed gradients. */
static void check_inner_products(int64_t length, int is_scaled) {
  enum { kSamples = 3, kRows = 70, kColumns = 60, kSize = kRows * kColumns };
  int32_t indices[kSamples] = {5, 69, 5};
  gradvar_term terms[3] = {
      {.size = sizeof *terms,
       .kind = GRADVAR_DENSE,
       .inputs = filled(3, (int64_t[]){kSamples, length, kColumns}),
       .grad_outputs = filled(3, (int64_t[]){kSamples, length, kRows}),
       .factor = -2},
      {.size = sizeof *terms,
       .kind = GRADVAR_EMBEDDING,
       .inputs = {indices, GRADVAR_INT32, 1, {kSamples}, {sizeof *indices}},
       .grad_outputs = filled(2, (int64_t[]){kSamples, kColumns}),
       .num_embeddings = kRows},
      {.size = sizeof *terms, .grad_outputs = filled(1, (int64_t[]){kSamples})}};
  float *direction = filled(1, (int64_t[]){kSize}).data,
        *formed = filled(2, (int64_t[]){kSamples, kSize}).data;
  const float* bias = terms[2].grad_outputs.data;
  for (int i = 0; i < 3 && is_scaled; ++i) {
    terms[i].scale = direction;
    terms[i].scale_dtype = GRADVAR_FLOAT32;
  }
  const int32_t counts[] = {2, 1};
  const void* directions[] = {direction, direction};
  double dots[kSamples], own[kSamples * kSamples], crossed[kSamples * kSamples];
  RUN(gradvar_materialize(terms, 2, GRADVAR_FLOAT32, formed, &context));
  RUN(gradvar_dot(terms, counts, 2, directions, GRADVAR_FLOAT32, dots, &context));
  RUN(gradvar_gram(terms, counts, NULL, NULL, 2, GRADVAR_FLOAT32, own, &context));
  RUN(gradvar_gram(terms, counts, terms, counts, 2, GRADVAR_FLOAT64, crossed, &context));
  const double bias_scale = is_scaled ? direction[0] : 1;
  for (int pair = 0; pair < kSamples * kSamples; ++pair) {
    const int n = pair / kSamples, m = pair % kSamples;
    double dot = bias_scale * bias[n] * direction[0],
           product = bias_scale * bias_scale * bias[n] * bias[m];
    for (int i = 0; i < kSize; ++i) {
      dot += (double)formed[n * kSize + i] * direction[i];
      product += (double)formed[n * kSize + i] * formed[m * kSize + i];
    }
    NEAR(dots[n], dot);
    NEAR(own[pair], product);
    NEAR(crossed[pair], product);
  }

  check_sketches(terms, formed, kSamples, kRows, kColumns);
  REFUSED(gradvar_dot(terms, counts, 2, NULL, GRADVAR_FLOAT32, dots, &context),
          "directions is NULL");
  REFUSED(gradvar_gram(terms, counts, NULL, NULL, 2, 0, own, &context), "dtype");
  REFUSED(gradvar_gram(terms, counts, terms + 2, counts + 1, 1, GRADVAR_FLOAT32, own, &context),
          "in others");
  for (int i = 0; i < 3; ++i) free(terms[i].grad_outputs.data);
  free(terms[0].inputs.data);
  free(direction);
  free(formed);
}

int main(void) {
  EXPECT(gradvar_abi_version() == GRADVAR_ABI_VERSION);
  test_layers();
  test_normalization();
  test_parity();
  test_fwht();
  check_targets(70);
  check_targets(700);
  check_inner_products(2, 0);
  check_inner_products(40, 0);
  check_inner_products(1, 1);
  test_refusals();
  printf("abi: %d passed, %d failed\n", passed, failed);
  return failed != 0;
}
