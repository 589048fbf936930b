/* Calls every function of the header beside it, on numbers that can be checked by hand. */
#include <gradvar.h>
#include <math.h>
#include <stdio.h>

static int failed;

#define EXPECT(condition) \
  if (!(condition)) failed = printf("line %d: %s\n", __LINE__, gradvar_last_error())
#define OK(call) EXPECT((call) == GRADVAR_OK)
#define NEAR(value, wanted) EXPECT(fabs((value) - (wanted)) < 1e-12)

static gradvar_tensor matrix(double* data, int64_t rows, int64_t columns) {
  return (gradvar_tensor){data, GRADVAR_FLOAT64, 2, {rows, columns}, {8 * columns, 8}};
}

int main(void) {
  static char workspace[1 << 25];
  const gradvar_context context = {.size = sizeof context,
                                   .workspace = workspace,
                                   .workspace_bytes = sizeof workspace,
                                   .threads = 1};
  EXPECT(gradvar_abi_version() == GRADVAR_ABI_VERSION);

  /* An array of two terms, so that their size matters. The gradients are 3, 8, 15 and 24. */
  double x[] = {1, 2, 3, 4}, out[4];
  const gradvar_tensor column = matrix(x, 4, 1), result = matrix(out, 4, 1);
  const gradvar_term terms[] = {
      {.size = sizeof *terms, .kind = GRADVAR_DENSE, .inputs = column, .grad_outputs = column},
      {.size = sizeof *terms, .kind = GRADVAR_ARRAY, .grad_outputs = column, .factor = 2}};
  OK(gradvar_materialize(terms, 2, GRADVAR_FLOAT64, out, &context));
  NEAR(out[3], 24);
  OK(gradvar_sum(terms, 2, x, GRADVAR_FLOAT64, out, &context));
  NEAR(out[0], 160);
  OK(gradvar_squared_norms(terms, 2, 0, out, &context));
  NEAR(out[1], 64);

  double mean, deviations, groups[GRADVAR_GROUP_DOUBLES(1)];
  gradvar_moments moments = {sizeof moments, 1, 0, &mean, &deviations, groups};
  gradvar_snr snr, same;
  OK(gradvar_moments_reset(&moments, &context));
  OK(gradvar_moments_add(&moments, 0, terms, 2, NULL, NULL, &context));
  moments.count = 4;
  OK(gradvar_moments_snr(&moments, &snr, &context));
  NEAR(snr.noise, 83);
  OK(gradvar_snr_from_totals(4, mean * mean, deviations, &same));
  NEAR(same.signal, 135.5);

  OK(gradvar_fwht(&column, 0, 1, &result, &context));
  NEAR(out[2], -4);

  /* Two parameters, one term each: <g_n, g_m> is (n m)^2 + 4 n m. */
  double signs[] = {1, 1, 1, 1, -1, -1, -1, -1};
  const gradvar_tensor slopes = matrix(signs, 2, 4);
  const int32_t counts[] = {1, 1};
  gradvar_estimate estimate;
  OK(gradvar_target_variance(terms, counts, 2, &slopes, GRADVAR_FLOAT64, &estimate, &context));
  NEAR(estimate.plugin, (900 + 400) / 16.0);

  /* One linear layer on two bits, so |g|^2 is 1 + the number of bits that are set. */
  const int64_t widths[] = {2, 1};
  const void* layer[] = {x};
  const gradvar_parity_problem problem = {sizeof problem, GRADVAR_FLOAT64, GRADVAR_RELU,
                                          GRADVAR_SQUARE, GRADVAR_BINARY,  1,
                                          widths,         layer,           layer};
  const uint64_t point = 3;
  OK(gradvar_parity_variance(&problem, 0, 1, out, &context));
  NEAR(out[0], 7 / 16.0);
  OK(gradvar_parity_terms(&problem, &point, 1, out, &context));
  NEAR(out[1], 3);
  return failed != 0;
}
