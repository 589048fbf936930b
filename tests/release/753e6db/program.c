/* Uses the functions and fields that the header beside it added, on numbers that can be checked by
 * hand. */
#include <gradvar.h>
#include <math.h>
#include <stdio.h>

static int failed;

#define EXPECT(condition) \
  if (!(condition)) failed = printf("line %d: %s\n", __LINE__, gradvar_last_error())
#define OK(call) EXPECT((call) == GRADVAR_OK)
#define NEAR(value, wanted) EXPECT(fabs((value) - (wanted)) < 1e-12)

int main(void) {
  static char workspace[1 << 25];
  const gradvar_context context = {.size = sizeof context,
                                   .workspace = workspace,
                                   .workspace_bytes = sizeof workspace,
                                   .threads = 1};
  EXPECT(gradvar_abi_version() == GRADVAR_ABI_VERSION);

  /* The gradients are 1, 4, 9 and 16. */
  double x[] = {1, 2, 3, 4}, out[16];
  const gradvar_tensor column = {x, GRADVAR_FLOAT64, 2, {4, 1}, {8, 8}};
  const gradvar_term term = {.size = sizeof term,
                             .kind = GRADVAR_DENSE,
                             .inputs = column,
                             .grad_outputs = column,
                             .allow_tf32 = 1};
  const int32_t counts[] = {1};
  const void* directions[] = {x + 1};
  OK(gradvar_dot(&term, counts, 1, directions, GRADVAR_FLOAT64, out, &context));
  NEAR(out[3], 32);
  OK(gradvar_gram(&term, counts, NULL, NULL, 1, GRADVAR_FLOAT64, out, &context));
  NEAR(out[1 * 4 + 2], 36);

  double sum, mean[2], deviations[2], groups[2][GRADVAR_GROUP_DOUBLES(1)];
  gradvar_moments both[] = {{sizeof *both, 1, 0, mean, deviations, groups[0]},
                            {sizeof *both, 1, 0, mean + 1, deviations + 1, groups[1]}};
  for (int i = 0; i < 2; ++i) {
    OK(gradvar_moments_reset(&both[i], &context));
    OK(gradvar_fused_product(&term, &sum, out, &both[i], 0, &context));
    both[i].count = 4;
    NEAR(sum, 30);
    NEAR(out[2], 81);
  }
  gradvar_summary summary;
  OK(gradvar_moments_merge(&both[0], &both[1], &context));
  both[0].count = 8;
  OK(gradvar_moments_summary(&both[0], &summary, &context));
  NEAR(summary.snr.noise, 2 * 129 / 7.0);

  /* Two ragged samples, 4 and 1 + 9 + 16, times a scale of 3. */
  int32_t owners[] = {1, 0, 1, 1};
  gradvar_term ragged = term;
  ragged.sample_ids = (gradvar_tensor){owners, GRADVAR_INT32, 1, {4}, {4}};
  ragged.num_samples = 2;
  ragged.scale = x + 2;
  ragged.scale_dtype = GRADVAR_FLOAT64;
  OK(gradvar_materialize(&ragged, 1, GRADVAR_FLOAT64, out, &context));
  NEAR(out[0], 12);
  NEAR(out[1], 78);

  /* The network x0 + 2 x1 + 1 scores 3 and 4 at the corners (0, 1) and (1, 1). With labels of 1 and
   * -1, the square loss has the slopes 2 and 5 there. */
  const int64_t widths[] = {2, 1};
  const void* layer[] = {x};
  const gradvar_parity_problem problem = {sizeof problem, GRADVAR_FLOAT64, GRADVAR_RELU,
                                          GRADVAR_SQUARE, GRADVAR_BINARY,  1,
                                          widths,         layer,           layer};
  const int32_t coordinate = 0;
  const uint64_t point = 2;
  const double labels[] = {1, -1};
  const gradvar_subcubes subcubes = {sizeof subcubes, 1, 1, 1, 1, &coordinate, &point, labels};
  double sums[3] = {0};
  OK(gradvar_parity_gradient(&problem, &subcubes, sums, &context));
  NEAR(sums[0], 5);
  NEAR(sums[2], 7);
  return failed != 0;
}
