// What the library shares with its own Python extension and emulator. Not part of the stable ABI.
#pragma once

#include "gradvar.h"

extern "C" {

// One kernel launch as data. Grids and blocks are one-dimensional, because y and z stop at 65,535.
// A launcher must ask for shared memory past 48 KiB. Only tensor cores' kernels take that, and at
// most the 99 KiB that all their cards have.
struct gradvar_launch {
  const char* source;  // the kernel's file, relative to csrc/
  const char* kernel;
  uint32_t blocks, threads, shared_bytes;
  const void* parameters;  // the kernel's one argument, a plain struct
  size_t parameter_bytes;
};

struct gradvar_launcher {
  int32_t multiprocessors;
  int32_t architecture;  // that the kernels are compiled for, such as 90
  // Returns NULL, or a message that stays valid until the operation returns.
  const char* (*launch)(void* user, const gradvar_launch* launch);
  void* user;
};

GRADVAR_API gradvar_status gradvar_internal_cpu(const char** isa, int32_t* threads);
// The instruction sets that this processor can run, best first; NULL past the last.
GRADVAR_API const char* gradvar_internal_supported_isa(int32_t index);

// Copies `count` rows of a tensor into a dense one. The caller has checked their indices.
GRADVAR_API gradvar_status gradvar_internal_take_rows(const gradvar_tensor* from,
                                                      const int64_t* rows, int64_t count, void* to,
                                                      const gradvar_context* context);

// totals[n] = the sum of the squares of rows[n], or with `is_linear`, of its entries.
struct gradvar_row_totals {
  gradvar_tensor rows;
  double* totals;
  int32_t is_linear;
};
// Many arrays at once, which a GPU takes in a few launches.
GRADVAR_API gradvar_status gradvar_internal_row_totals(const gradvar_row_totals* arrays,
                                                       int64_t count,
                                                       const gradvar_context* context);

// If one launch of the fused product is the quickest way to the norms and to what else is wanted,
// its number of tiles; otherwise 0.
GRADVAR_API gradvar_status gradvar_internal_fused_tiles(const gradvar_term* terms,
                                                        int32_t term_count, int32_t has_sum,
                                                        int32_t has_moments, int64_t* tiles,
                                                        const gradvar_context* context);

// gradvar_fused_product, for a product that may be followed by lookups, as a tied table's is. With
// that many `tiles`, `norms` gets [sample][tile] for the caller to add up, and `batch_sum` may be
// null.
GRADVAR_API gradvar_status gradvar_internal_fused_product(
    const gradvar_term* terms, int32_t term_count, void* batch_sum, double* norms, int64_t tiles,
    const gradvar_moments* moments, int64_t offset, const gradvar_context* context);

// gradvar_moments_add for arrays that lack some rows of tables, so that these terms' parameters
// start at `place` in them. `rows` is null, or lists those that a lookup's table has. Python checks
// the arguments.
GRADVAR_API gradvar_status gradvar_internal_moments_add_held(const gradvar_moments* moments,
                                                             int64_t offset, int64_t place,
                                                             const int64_t* rows, int64_t row_count,
                                                             const gradvar_term* terms,
                                                             int32_t term_count,
                                                             const gradvar_context* context);

// 0 if the library was built without OpenMP.
GRADVAR_API int32_t gradvar_internal_has_threads(void);

// add_spectrum of ops/parity/steps.h. Python checks its arguments.
GRADVAR_API gradvar_status gradvar_internal_parity_spectrum(
    const gradvar_parity_problem* problem, int32_t centred, void* factors, int64_t held,
    int64_t batch, int64_t shard, int64_t shards, double* spectrum, const gradvar_context* context);

// Fails, and says why, unless the native launcher finds a GPU.
GRADVAR_API gradvar_status gradvar_internal_check_launcher(void);
}
