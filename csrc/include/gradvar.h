/* The C interface of gradvar. C99.
 *
 * Every operation takes a gradvar_context and returns a gradvar_status. The caller owns inputs,
 * outputs and workspace. Nothing here prints, exits or throws, and on a CUDA device nothing
 * allocates or synchronises, so a graph can capture any call.
 *
 * Zero every struct before filling it, and set its `size` to its sizeof. A later header may add
 * fields at the end. Its library then refuses the shorter struct, and says to recompile.
 */
#ifndef GRADVAR_H
#define GRADVAR_H

#include <stddef.h>
#include <stdint.h>

/* Raised whenever a program that was built on an earlier header has to be recompiled. */
#define GRADVAR_ABI_VERSION 2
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
enum { GRADVAR_INT32 = 5, GRADVAR_INT64 = 6 };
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

/* ---- Per-sample gradients -------------------------------------------------------------------- */

#define GRADVAR_MAX_DIMS 8

/* Strides are in bytes, and may be zero or negative. On a GPU, elements must be aligned. */
typedef struct gradvar_tensor {
  void* data;
  int32_t dtype;
  int32_t ndim;
  int64_t shape[GRADVAR_MAX_DIMS];
  int64_t strides[GRADVAR_MAX_DIMS];
} gradvar_tensor;

/* Axis 0 of every tensor counts the N samples, unless they are ragged; see gradvar_term.
 *
 *   kind       inputs                 grad_outputs             one sample's gradient
 *   ARRAY      unused                 (N, ...), the gradients  (...)
 *   DENSE      (N, ..., in)           (N, ..., out)            (out, in)
 *   CONV       (N, in, 1 to 3 axes)   (N, out, 1 to 3 axes)    (out, in / groups, kernel_size...)
 *   EMBEDDING  (N, ...), integers     (N, ..., width)          (num_embeddings, width)
 *   BIAS       unused                 (N, ...)                 the axes in parameter_axes
 *   SCALE      like grad_outputs      (N, ...)                 the axes in parameter_axes */
enum {
  GRADVAR_ARRAY = 0,
  GRADVAR_DENSE = 1,
  GRADVAR_CONV = 2,
  GRADVAR_EMBEDDING = 3,
  GRADVAR_BIAS = 4,
  GRADVAR_SCALE = 5
};

/* One use of a parameter. Operations take an array of these, whose gradients they add up. */
typedef struct gradvar_term {
  size_t size;
  int32_t kind;
  uint32_t parameter_axes; /* BIAS and SCALE: bit i is set if axis i belongs to the parameter */
  gradvar_tensor inputs, grad_outputs;
  double factor; /* multiplies the gradients, such as N to undo a mean loss; 0 stands for 1 */

  /* CONV, with one entry per spatial axis. `padding` counts the zeros before the input; as many
   * follow it as the shape of grad_outputs needs. */
  int64_t kernel_size[3], stride[3], padding[3], dilation[3], groups;

  /* EMBEDDING. An index out of range is an error on the CPU, and gives NaN on a GPU. */
  int64_t num_embeddings;
  int64_t padding_idx; /* the row that gets no gradient, if has_padding_idx is not 0 */
  int32_t has_padding_idx;

  /* Ragged samples, unless sample_ids.ndim is 0. Axis 0 of the other tensors then counts rows, and
   * row r belongs to sample sample_ids[r], in any order. A sample without rows has a zero gradient.
   * An id out of range is an error on the CPU, and gives NaN on a GPU. */
  gradvar_tensor sample_ids; /* one axis of integers */
  int64_t num_samples;

  /* NULL, or one factor for each entry of the parameter, such as an optimizer's preconditioner:
   * dense, in the gradient's shape. All the terms of a parameter must have the same. It counts as
   * an input, and as a part of `factor`. gradvar_target_variance takes none. */
  const void* scale;
  int32_t scale_dtype; /* GRADVAR_FLOAT32 or GRADVAR_FLOAT64 */

  /* Not 0 lets a GPU round two float32 factors to TF32, which has 11 significant bits, and multiply
   * them on tensor cores. Two factors of one 16-bit dtype go there anyway, and lose nothing. */
  int32_t allow_tf32;
} gradvar_term;

/* These two write dense, row-major gradients of `dtype`, GRADVAR_FLOAT32 or GRADVAR_FLOAT64, and
 * form their products in it. The first writes all N. */
GRADVAR_API gradvar_status gradvar_materialize(const gradvar_term* terms, int32_t term_count,
                                               int32_t dtype, void* gradients,
                                               const gradvar_context* context);

/* The sum over n of weights[n] times gradient n. NULL weights are all 1. */
GRADVAR_API gradvar_status gradvar_sum(const gradvar_term* terms, int32_t term_count,
                                       const double* weights, int32_t dtype, void* sum,
                                       const gradvar_context* context);

/* All N gradients of a LayerNorm's or an RMSNorm's weight and bias, in one pass and with no
 * normalised copy of its input. `term` is a SCALE without a scale, whose inputs are the layer's
 * own: they are read as (inputs - mean) * inverse_deviation. Those two have their shape, with 1 on
 * the parameter's axes. `weight` and `bias` are dense arrays of `dtype`. `mean` and `bias` may be
 * NULL. */
GRADVAR_API gradvar_status gradvar_normalization_gradients(const gradvar_term* term,
                                                           const gradvar_tensor* mean,
                                                           const gradvar_tensor* inverse_deviation,
                                                           int32_t dtype, void* weight, void* bias,
                                                           const gradvar_context* context);

/* Stores each sample's squared norm in norms[n], or adds it there if `accumulate` is not 0. */
GRADVAR_API gradvar_status gradvar_squared_norms(const gradvar_term* terms, int32_t term_count,
                                                 int32_t accumulate, double* norms,
                                                 const gradvar_context* context);

/* The next two cover a whole model: the first term_counts[0] terms belong to its first parameter,
 * and so on. Products are formed in `dtype`, GRADVAR_FLOAT32 or GRADVAR_FLOAT64. In float32, all
 * results are NaN if products may have left its range, or all are zero, or an input is not finite;
 * then call again with float64.
 *
 * dots[n] is the inner product of gradient n with a direction. `directions` is in host memory, and
 * points for each parameter to a dense array of `dtype` on the context's device. */
GRADVAR_API gradvar_status gradvar_dot(const gradvar_term* terms, const int32_t* term_counts,
                                       int32_t parameters, const void* const* directions,
                                       int32_t dtype, double* dots, const gradvar_context* context);

/* gram[n * M + m] is the inner product of gradient n with gradient m of `others`, which has M
 * samples. If `others` is NULL, that is the same gradients, at half the cost. */
GRADVAR_API gradvar_status gradvar_gram(const gradvar_term* terms, const int32_t* term_counts,
                                        const gradvar_term* others, const int32_t* other_counts,
                                        int32_t parameters, int32_t dtype, double* gram,
                                        const gradvar_context* context);

/* ---- Sketches -------------------------------------------------------------------------------- */

#define GRADVAR_MAX_SKETCH (1 << 24)

/* A parameter, as far as its sketch depends on it. All of this is host memory. */
typedef struct gradvar_leaf {
  size_t size;
  const char*
      name; /* each parameter needs its own. Python's is the JSON of its path: ["fc.bias"] */
  int32_t ndim;
  const int64_t* shape;
  int64_t offset; /* where its terms cover only some of its entries, the first of those; or 0 */
} gradvar_leaf;

/* A random linear map of each sample's whole gradient to `size` numbers, whose inner products
 * estimate those of the gradients without bias. It stores them in row n of `sketches`, or adds them
 * there if `accumulate` is not 0, so a model can be sketched a layer at a time. Terms are as in
 * gradvar_dot, with a leaf for each parameter. The map depends on size, seed and the leaves' names
 * and shapes alone, in every release. */
GRADVAR_API gradvar_status gradvar_sketch(const gradvar_term* terms, const int32_t* term_counts,
                                          const gradvar_leaf* leaves, int32_t parameters,
                                          int64_t size, uint64_t seed, int32_t accumulate,
                                          float* sketches, const gradvar_context* context);

/* ---- Moments and signal-to-noise ratio ------------------------------------------------------- */

/* How many doubles gradvar_moments.groups needs. */
#define GRADVAR_GROUP_DOUBLES(parameters) (16 * (1 + ((parameters) < 32768 ? (parameters) : 32768)))

/* Running statistics of a model's gradient, all its parameters laid end to end. The struct is host
 * memory, and the arrays are on the context's device. Without squared_deviations there are no
 * variances, and the noise loses one digit for each factor of ten that the SNR has above 1. Without
 * groups the standard error is an upper bound. At least one of the two must be given. */
typedef struct gradvar_moments {
  size_t size;
  int64_t parameters;
  int64_t count;              /* the samples added so far; the caller advances it */
  double* mean;               /* [parameters] */
  double* squared_deviations; /* [parameters] or NULL: the variance times count - 1 */
  double* groups;             /* [GRADVAR_GROUP_DOUBLES(parameters)] or NULL */
} gradvar_moments;

/* Sets count to 0 and clears groups. Call it before the first batch. */
GRADVAR_API gradvar_status gradvar_moments_reset(gradvar_moments* moments,
                                                 const gradvar_context* context);

/* Adds a batch to the parameters from `offset` on. Call it for each part of the model, and then add
 * N to moments->count. NaN or infinity in the batch spreads to the statistics.
 *
 * `batch_sum` is NULL, or the sum of the N gradients without their `factor`, if the caller has it:
 * dense, float64 if an input is, and otherwise float32. `norms` is NULL, or takes the N squared
 * norms. Each can save a matrix product. */
GRADVAR_API gradvar_status gradvar_moments_add(const gradvar_moments* moments, int64_t offset,
                                               const gradvar_term* terms, int32_t term_count,
                                               const void* batch_sum, double* norms,
                                               const gradvar_context* context);

/* A DENSE or CONV layer's weight gradient and its statistics, from the one product that the weight
 * gradient takes. Use it in place of your own kernel for that product.
 *
 * `batch_sum` gets the sum of the N gradients without their `factor`: dense, float64 if an input
 * is, and otherwise float32. `norms` is NULL, or takes the N squared norms. `moments` is NULL, or
 * gains the batch as in gradvar_moments_add. Variances take a second product where a sample has
 * just one position, and a float64 one for the parts of the weight whose mean is past 100 standard
 * deviations. */
GRADVAR_API gradvar_status gradvar_fused_product(const gradvar_term* term, void* batch_sum,
                                                 double* norms, const gradvar_moments* moments,
                                                 int64_t offset, const gradvar_context* context);

/* Adds the samples of `other`, as if they had come after those of `moments`. Then add other->count
 * to moments->count. */
GRADVAR_API gradvar_status gradvar_moments_merge(const gradvar_moments* moments,
                                                 const gradvar_moments* other,
                                                 const gradvar_context* context);

/* With m the mean gradient and S the sample covariance of N gradients: */
typedef struct gradvar_snr {
  double snr;            /* signal / noise; negative values are part of being unbiased */
  double signal;         /* |m|^2 - noise / N */
  double noise;          /* the trace of S */
  double plugin;         /* |m|^2 / (noise (N - 1) / N), which is never far below 1 / N */
  double noise_scale;    /* noise / signal; infinite unless signal > 0 */
  double standard_error; /* of snr */
  double degrees;        /* of freedom, for an interval from Student's t */
} gradvar_snr;

/* Needs count >= 2. `result` is on the context's device. */
GRADVAR_API gradvar_status gradvar_moments_snr(const gradvar_moments* moments, gradvar_snr* result,
                                               const gradvar_context* context);

typedef struct gradvar_summary {
  gradvar_snr snr;
  double heavy_tailed; /* 1 if a few samples carry the norms, so the error may be too small; or 0 */
} gradvar_summary;

/* The same with a check of the tails, which needs `groups`. */
GRADVAR_API gradvar_status gradvar_moments_summary(const gradvar_moments* moments,
                                                   gradvar_summary* result,
                                                   const gradvar_context* context);

/* The SNR from |m|^2 and the sum of |g_n - m|^2, with an upper bound as the standard error. Host
 * memory only. */
GRADVAR_API gradvar_status gradvar_snr_from_totals(int64_t count, double squared_mean,
                                                   double squared_deviations, gradvar_snr* result);

/* ---- The Walsh-Hadamard transform ------------------------------------------------------------ */

/* out[v] = scale * the sum over u of (-1)^popcount(u & v) x[u], along `axis`, whose length is a
 * power of two up to 2^30. `out` has the shape and dtype of x and may overlap it in any way, but
 * not itself. The 16-bit dtypes are summed in float32. Ask for the workspace with the same data
 * pointers: its size depends on their overlap and alignment. */
GRADVAR_API gradvar_status gradvar_fwht(const gradvar_tensor* x, int32_t axis, double scale,
                                        const gradvar_tensor* out, const gradvar_context* context);

/* ---- Any class of targets -------------------------------------------------------------------- */

typedef struct gradvar_estimate {
  double value;          /* without bias, so it can be negative */
  double plugin;         /* the plain estimate, which has a floor of order 1 / N */
  double standard_error; /* of value; infinite for N < 4 */
} gradvar_estimate;

/* The variance of the loss's gradient over H targets, from N >= 2 independent points. The terms
 * give the gradient of the network's output at each point: the first term_counts[0] belong to the
 * first parameter, and so on. `slopes` is (H, N): the loss's derivative for each target's label.
 *
 * Products are formed in `dtype`, GRADVAR_FLOAT32 or GRADVAR_FLOAT64. The result is NaN if they
 * may have left its range, or an input is not finite. `result` is on the context's device. */
GRADVAR_API gradvar_status gradvar_target_variance(const gradvar_term* terms,
                                                   const int32_t* term_counts, int32_t parameters,
                                                   const gradvar_tensor* slopes, int32_t dtype,
                                                   gradvar_estimate* result,
                                                   const gradvar_context* context);

/* ---- Parities -------------------------------------------------------------------------------- */

enum { GRADVAR_RELU = 0, GRADVAR_TANH = 1, GRADVAR_SIGMOID = 2, GRADVAR_GELU = 3 };
enum { GRADVAR_HINGE = 0, GRADVAR_SQUARE = 1, GRADVAR_LOGISTIC = 2 };
enum { GRADVAR_BINARY = 0, GRADVAR_SIGN = 1 };

/* A network, a loss and an input encoding. The three arrays are host memory; what `weights` and
 * `biases` point to is on the context's device, and must be finite. At a kink of ReLU or
 * the hinge the derivative is 0, and a point lies on the side that exact arithmetic gives. */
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

/* Weighted points, for several sums. Each listed point stands for the 2^bits corners that differ
 * from it only in its sum's coordinates. Corner c has bit k of c at coordinate k of those. */
typedef struct gradvar_subcubes {
  size_t size;
  int64_t sums;
  int64_t count; /* listed points for each sum: a power of two */
  int32_t bits;  /* from 0 to 8 */
  int32_t
      are_labels; /* 0: a weight is b times the coefficient. 1: the loss's slope for that label */
  const int32_t* coordinates; /* [sums][bits], in host memory */
  const uint64_t* points;     /* [sums][count], each as above */
  const double* coefficients; /* [sums][count][2^bits] */
} gradvar_subcubes;

/* Adds each sum of g times the weights to its row of `sums`. A row holds each layer in turn, as a
 * matrix (out, in + 1) with the biases last. */
GRADVAR_API gradvar_status gradvar_parity_gradient(const gradvar_parity_problem* problem,
                                                   const gradvar_subcubes* subcubes, double* sums,
                                                   const gradvar_context* context);

#ifdef __cplusplus
}
#endif
#endif
