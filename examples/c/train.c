/* Linear regression by SGD. The gradient's SNR starts near 1 / INPUTS and falls to zero as the
 * weights converge and only the labels' noise is left. */
#include <gradvar.h>
#include <stdio.h>
#include <stdlib.h>

enum { BATCH = 512, INPUTS = 8, STEPS = 60 };

static float inputs[BATCH][INPUTS], errors[BATCH][1], weights[INPUTS];
static double mean[INPUTS], deviations[INPUTS], groups[GRADVAR_GROUP_DOUBLES(INPUTS)];

static void check(gradvar_status status) {
  if (status == GRADVAR_OK) return;
  fprintf(stderr, "gradvar: %s\n", gradvar_last_error());
  exit(1);
}

static float uniform(void) { return 2 * (float)rand() / (float)RAND_MAX - 1; }

static gradvar_tensor matrix(void* data, int64_t rows, int64_t columns) {
  gradvar_tensor tensor = {data, GRADVAR_FLOAT32, 2, {rows, columns}, {4 * columns, 4}};
  return tensor;
}

/* The gradient of a sample's loss, error^2 / 2, is its error times its inputs. */
static void forward(void) {
  for (int n = 0; n < BATCH; ++n) {
    errors[n][0] = uniform() / 2;
    for (int i = 0; i < INPUTS; ++i) {
      inputs[n][i] = uniform();
      errors[n][0] += (weights[i] - (float)i) * inputs[n][i];
    }
  }
}

static void measure(const gradvar_term* layer, const gradvar_context* context, gradvar_snr* snr) {
  gradvar_moments moments = {sizeof moments, INPUTS, 0, mean, deviations, groups};
  check(gradvar_moments_reset(&moments, context));
  check(gradvar_moments_add(&moments, 0, layer, 1, NULL, NULL, context));
  moments.count += BATCH;
  check(gradvar_moments_snr(&moments, snr, context));
}

/* Asks each call how much scratch memory it needs, and allocates the most. */
static void allocate_workspace(const gradvar_term* layer, gradvar_context* context) {
  gradvar_moments moments = {sizeof moments, INPUTS, BATCH, mean, deviations, groups};
  gradvar_snr unused;
  size_t for_add, for_snr;
  context->required_workspace = &for_add;
  check(gradvar_moments_add(&moments, 0, layer, 1, NULL, NULL, context));
  context->required_workspace = &for_snr;
  check(gradvar_moments_snr(&moments, &unused, context));
  context->required_workspace = NULL;
  context->workspace_bytes = for_add > for_snr ? for_add : for_snr;
  context->workspace = malloc(context->workspace_bytes);
}

int main(void) {
  gradvar_context context = {.size = sizeof context, .device = GRADVAR_CPU};
  gradvar_term layer = {.size = sizeof layer, .kind = GRADVAR_DENSE};
  gradvar_snr first = {0}, snr = {0};
  layer.inputs = matrix(inputs, BATCH, INPUTS);
  layer.grad_outputs = matrix(errors, BATCH, 1);
  allocate_workspace(&layer, &context);

  for (int step = 0; step <= STEPS; ++step) {
    forward();
    measure(&layer, &context, &snr);
    if (step == 0) first = snr;
    if (step % 10 == 0) printf("step %2d  SNR %8.5f +- %.5f\n", step, snr.snr, snr.standard_error);
    for (int i = 0; i < INPUTS; ++i) weights[i] -= (float)(mean[i] / 2);
  }
  free(context.workspace);
  return first.snr > 0.08 && snr.snr < 0.01 ? 0 : 1;
}
