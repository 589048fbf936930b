/* Captures the operations in a CUDA graph, and checks replays on new inputs against the CPU. In the
 * global capture mode, an allocation or a wait inside any of them makes the capture fail. */
#include <cuda_runtime_api.h>
#include <gradvar.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { N = 20, T = 3, IN = 40, OUT = 24, SIZE = IN * OUT, D = 10, UNITS = 30, REPLAYS = 3 };
enum { WORKSPACE_BYTES = 1 << 28 };

typedef struct {
  float x[N * T * IN], delta[N * T * OUT];
  float first[UNITS * D], first_bias[UNITS], head[UNITS], head_bias[1];
} Inputs;

typedef struct {
  double gradients[N * SIZE], sum[SIZE], norms[N];
  double mean[2 * SIZE], deviations[2 * SIZE], groups[GRADVAR_GROUP_DOUBLES(2 * SIZE)];
  gradvar_snr snr;
  double parity[2];
} Outputs;

static void require(int holds, const char* what, const char* why) {
  if (holds) return;
  printf("%s: %s\n", what, why);
  exit(1);
}

#define CUDA(call)                                                   \
  do {                                                               \
    const cudaError_t error = (call);                                \
    require(error == cudaSuccess, #call, cudaGetErrorString(error)); \
  } while (0)
#define GRADVAR(call)                                           \
  do {                                                          \
    const gradvar_status status = (call);                       \
    require(status == GRADVAR_OK, #call, gradvar_last_error()); \
  } while (0)

static gradvar_tensor sequences(float* data, int64_t length, int64_t width) {
  return (gradvar_tensor){
      data, GRADVAR_FLOAT32, 3, {N, length, width}, {4 * length * width, 4 * width, 4}};
}

static gradvar_term dense(Inputs* in, int64_t length) {
  return (gradvar_term){.size = sizeof(gradvar_term),
                        .kind = GRADVAR_DENSE,
                        .inputs = sequences(in->x, length, IN),
                        .grad_outputs = sequences(in->delta, length, OUT)};
}

/* `in` and `out` are on the context's device. The structs here are gone before any replay. */
static void compute(Inputs* in, Outputs* out, const gradvar_context* context) {
  const gradvar_term sequence = dense(in, T), single = dense(in, 1);
  GRADVAR(gradvar_materialize(&sequence, 1, GRADVAR_FLOAT64, out->gradients, context));
  GRADVAR(gradvar_squared_norms(&sequence, 1, 0, out->norms, context));
  GRADVAR(gradvar_sum(&sequence, 1, out->norms, GRADVAR_FLOAT64, out->sum, context));

  gradvar_moments moments = {sizeof moments, 2 * SIZE, 0, out->mean, out->deviations, out->groups};
  GRADVAR(gradvar_moments_reset(&moments, context));
  GRADVAR(gradvar_moments_add(&moments, 0, &sequence, 1, NULL, NULL, context));
  GRADVAR(gradvar_moments_add(&moments, SIZE, &single, 1, NULL, NULL, context));
  moments.count += N;
  GRADVAR(gradvar_moments_snr(&moments, &out->snr, context));

  const int64_t widths[] = {D, UNITS, 1};
  const void *weights[] = {in->first, in->head}, *biases[] = {in->first_bias, in->head_bias};
  const gradvar_parity_problem problem = {.size = sizeof problem,
                                          .dtype = GRADVAR_FLOAT32,
                                          .layers = 2,
                                          .widths = widths,
                                          .weights = weights,
                                          .biases = biases};
  GRADVAR(gradvar_parity_variance(&problem, 0, 1, out->parity, context));
}

static void* on_gpu(size_t bytes) {
  void* memory;
  CUDA(cudaMalloc(&memory, bytes));
  return memory;
}

int main(void) {
  cudaStream_t stream;
  CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  const gradvar_context cpu = {
      .size = sizeof cpu, .workspace = malloc(WORKSPACE_BYTES), .workspace_bytes = WORKSPACE_BYTES};
  const gradvar_context gpu = {.size = sizeof gpu,
                               .device = GRADVAR_CUDA,
                               .stream = stream,
                               .workspace = on_gpu(WORKSPACE_BYTES),
                               .workspace_bytes = WORKSPACE_BYTES};
  static Inputs in;
  static Outputs expected, found;
  Inputs* gpu_in = on_gpu(sizeof in);
  Outputs* gpu_out = on_gpu(sizeof found);

  /* With no warm-up, so the library's first use of CUDA is inside the capture. */
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  compute(gpu_in, gpu_out, &gpu);
  CUDA(cudaStreamEndCapture(stream, &graph));
  CUDA(cudaGraphInstantiate(&replay, graph, 0));

  for (int round = 0; round < REPLAYS; ++round) {
    /* Quarters, so that float32 products are exact. */
    for (size_t i = 0; i < sizeof in / 4; ++i) ((float*)&in)[i] = (float)(rand() % 9 - 3) / 4;
    CUDA(cudaMemcpyAsync(gpu_in, &in, sizeof in, cudaMemcpyHostToDevice, stream));
    CUDA(cudaMemsetAsync(gpu_out, 0xff, sizeof found, stream));
    CUDA(cudaGraphLaunch(replay, stream));
    CUDA(cudaMemcpyAsync(&found, gpu_out, sizeof found, cudaMemcpyDeviceToHost, stream));
    CUDA(cudaStreamSynchronize(stream));
    compute(&in, &expected, &cpu);
    for (size_t i = 0; i < sizeof found / 8; ++i) {
      const double got = ((double*)&found)[i], wanted = ((double*)&expected)[i];
      if (fabs(got - wanted) <= 1e-6 * fabs(wanted) + 1e-12) continue;
      printf("replay %d: output %zu is %g, and %g on the CPU\n", round, i, got, wanted);
      return 1;
    }
  }
  printf("%d replays agree with the CPU\n", REPLAYS);
  return 0;
}
