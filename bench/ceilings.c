/* Loops that touch no memory, or do nothing else, to measure what this processor can do at best. */
#include <stddef.h>

#if defined(__AVX512BW__)
#define BYTES 64
#elif defined(__AVX2__)
#define BYTES 32
#else
#define BYTES 16
#endif
#define CHAINS 12

#ifdef __x86_64__
#define KEEP(value) __asm__ volatile("" : "+v"(value))
#else
#define KEEP(value) __asm__ volatile("" : "+w"(value))
#endif

typedef float Floats __attribute__((vector_size(BYTES), aligned(4)));
typedef short Shorts __attribute__((vector_size(BYTES)));

/* Each of these two returns how many lane operations it did on `threads` threads. */
double multiply_adds(long rounds, int threads) {
#pragma omp parallel num_threads(threads)
  {
    Floats sums[CHAINS] = {{0}}, factor = {0};
    KEEP(factor);
    for (long round = 0; round < rounds; ++round) {
#pragma GCC unroll 16
      for (int i = 0; i < CHAINS; ++i) {
        sums[i] = sums[i] * factor + factor;
        KEEP(sums[i]);
      }
    }
  }
  return (double)rounds * threads * CHAINS * (BYTES / 4);
}

double short_adds(long rounds, int threads) {
#pragma omp parallel num_threads(threads)
  {
    Shorts sums[CHAINS] = {{0}}, step = {0};
    KEEP(step);
    for (long round = 0; round < rounds; ++round) {
#pragma GCC unroll 16
      for (int i = 0; i < CHAINS; ++i) {
        sums[i] += step;
        KEEP(sums[i]);
      }
    }
  }
  return (double)rounds * threads * CHAINS * (BYTES / 2);
}

/* `count` is a multiple of 2^16. */
float plain_sum(const float* values, long count, int threads) {
  float total = 0;
#pragma omp parallel for num_threads(threads) reduction(+ : total)
  for (long block = 0; block < count >> 16; ++block) {
    const Floats* vectors = (const Floats*)(values + (block << 16));
    Floats sums[4] = {{0}};
    for (size_t i = 0; i < (4 << 16) / BYTES; i += 4) {
      for (int k = 0; k < 4; ++k) sums[k] += vectors[i + k];
    }
    sums[0] += sums[1] + sums[2] + sums[3];
    for (int lane = 0; lane < BYTES / 4; ++lane) total += sums[0][lane];
  }
  return total;
}
