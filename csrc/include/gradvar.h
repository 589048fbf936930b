/* The C interface of gradvar. C99.
 *
 * Every operation takes a gradvar_context and returns a gradvar_status. The caller owns inputs,
 * outputs and workspace. Nothing here prints, exits or throws, and on a CUDA device nothing
 * allocates or synchronises, so a graph can capture any call.
 *
 * Zero every struct before filling it, and set its `size` to its sizeof.
 */
#ifndef GRADVAR_H
#define GRADVAR_H

#include <stddef.h>
#include <stdint.h>

#define GRADVAR_ABI_VERSION 1
#define GRADVAR_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Status and context ---------------------------------------------------------------------- */

typedef int32_t gradvar_status;
enum {
  GRADVAR_OK = 0,
  GRADVAR_INVALID_ARGUMENT = 1,
  GRADVAR_WORKSPACE_TOO_SMALL = 2,
  GRADVAR_DEVICE_ERROR = 3,
  GRADVAR_CANCELLED = 4,
  GRADVAR_INTERNAL_ERROR = 5
};

enum { GRADVAR_FLOAT16 = 1, GRADVAR_BFLOAT16 = 2, GRADVAR_FLOAT32 = 3, GRADVAR_FLOAT64 = 4 };
enum { GRADVAR_CPU = 0, GRADVAR_CUDA = 1 };

typedef struct gradvar_context {
  size_t size;
  int32_t device;       /* GRADVAR_CPU or GRADVAR_CUDA: where all data pointers live */
  int32_t device_index; /* which GPU */
  void* stream;         /* a cudaStream_t; NULL is the default stream */

  /* Scratch memory on the device, at any alignment. While `required_workspace` is not NULL, a call
   * only checks its arguments and stores there how many bytes it needs. */
  void* workspace;
  size_t workspace_bytes;
  size_t* required_workspace;

  int32_t threads; /* CPU threads; 0 is GRADVAR_NUM_THREADS, or else OpenMP's default */

  /* Optional. Long CPU operations call this often, on the calling thread, with the finished share
   * of the work. Returning non-zero ends the call with GRADVAR_CANCELLED. */
  int (*progress)(void* user, double fraction);
  void* progress_user;

  const struct gradvar_launcher* launcher; /* leave NULL */
} gradvar_context;

/* The GRADVAR_ABI_VERSION that the library was built with. */
GRADVAR_API int32_t gradvar_abi_version(void);

/* Why this thread's latest failed call failed. Valid until its next failure. */
GRADVAR_API const char* gradvar_last_error(void);

/* ---- Parities -------------------------------------------------------------------------------- */

enum { GRADVAR_RELU = 0, GRADVAR_TANH = 1, GRADVAR_SIGMOID = 2, GRADVAR_GELU = 3 };
enum { GRADVAR_HINGE = 0, GRADVAR_SQUARE = 1, GRADVAR_LOGISTIC = 2 };
enum { GRADVAR_BINARY = 0, GRADVAR_SIGN = 1 };

/* A network, a loss and an input encoding. The three arrays are host memory; what `weights` and
 * `biases` point to is on the context's device, and must be finite. */
typedef struct gradvar_parity_problem {
  size_t size;
  int32_t dtype; /* GRADVAR_FLOAT32 or GRADVAR_FLOAT64 */
  int32_t activation;
  int32_t loss;
  int32_t encoding;
  int32_t layers;
  const int64_t* widths;      /* layers + 1 entries: d first, 1 last */
  const void* const* weights; /* weights[l] is widths[l + 1] x widths[l], row-major */
  const void* const* biases;
} gradvar_parity_problem;

/* The exact variance of the gradient over all 2^d parities, into result[0], and its bound
 * G(w)^2 / 2^d, into result[1]. A network that overflows its dtype gives a result that is not
 * finite.
 *
 * `shards` is a power of two, at most 2^d. A call covers shard `shard` of the cube, and the results
 * of all shards add up to the answer; pass 0 and 1 for the whole. */
GRADVAR_API gradvar_status gradvar_parity_variance(const gradvar_parity_problem* problem,
                                                   int64_t shard, int64_t shards, double* result,
                                                   const gradvar_context* context);

/* The terms of that sum at chosen points. Point n is ceil(d / 64) words of `points`, coordinate i
 * being bit i % 64 of word i / 64. With g the gradient of the network's output and b the half
 * difference of the loss's slopes for the two labels, terms[2n] = b^2 |g|^2 and
 * terms[2n + 1] = |g|^2. */
GRADVAR_API gradvar_status gradvar_parity_terms(const gradvar_parity_problem* problem,
                                                const uint64_t* points, int64_t count,
                                                double* terms, const gradvar_context* context);

#ifdef __cplusplus
}
#endif
#endif
