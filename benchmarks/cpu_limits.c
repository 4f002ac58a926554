// Prints what this processor can do at best on OMP_NUM_THREADS threads: bytes read per second, then int8 operations
// per second. cpu.py builds and runs it.
#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#if defined(__AVX512VNNI__)
#include <immintrin.h>
typedef __m512i Vector;
#define DOT(sum, a) _mm512_dpbusd_epi32(sum, a, a)
#elif defined(__AVXVNNI__)
#include <immintrin.h>
typedef __m256i Vector;
#define DOT(sum, a) _mm256_dpbusd_avx_epi32(sum, a, a)
#elif defined(__AVX2__)
#include <immintrin.h>
typedef __m256i Vector;
#define DOT(sum, a) _mm256_madd_epi16(_mm256_maddubs_epi16(sum, a), a)
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
typedef int32x4_t Vector;
#define DOT(sum, a) vdotq_s32(sum, (int8x16_t)a, (int8x16_t)a)
#else
#error "no int8 dot product is known for this processor"
#endif

enum { BYTES = 1 << 30, STREAMS = 4, CHAINS = 12, STEPS = 20000000, REPEATS = 7 };
static volatile Vector opaque;  // keeps the compiler from removing the work

// Several streams for each thread keep more reads in flight than one does.
static double read_once(const Vector* data) {
  const int64_t length = BYTES / sizeof(Vector) / STREAMS;
#pragma omp parallel
  {
    Vector sum = opaque;
#pragma omp for
    for (int64_t i = 0; i < length; ++i)
      for (int stream = 0; stream < STREAMS; ++stream) sum ^= data[stream * length + i];
    opaque = sum;
  }
  return BYTES;
}

// Independent chains hide the instruction's latency. Each byte counts as a multiplication and an addition.
static double multiply_once(const Vector* data) {
#pragma omp parallel
  {
    Vector sums[CHAINS], factor = *data;
    for (int chain = 0; chain < CHAINS; ++chain) sums[chain] = opaque;
    for (int step = 0; step < STEPS; ++step)
      for (int chain = 0; chain < CHAINS; ++chain) sums[chain] = DOT(sums[chain], factor);
    for (int chain = 0; chain < CHAINS; ++chain) opaque = sums[chain];
  }
  return 2.0 * sizeof(Vector) * CHAINS * STEPS * omp_get_max_threads();
}

static double best_rate(double (*work)(const Vector*), const Vector* data) {
  double best = 0;
  for (int repeat = 0; repeat < REPEATS; ++repeat) {
    const double start = omp_get_wtime(), amount = work(data), rate = amount / (omp_get_wtime() - start);
    if (rate > best) best = rate;
  }
  return best;
}

int main(void) {
  Vector* data = aligned_alloc(1 << 21, BYTES);
  if (!data) return 1;
#ifdef MADV_HUGEPAGE
  madvise(data, BYTES, MADV_HUGEPAGE);
#endif
  memset(data, 1, BYTES);
  printf("%g %g\n", best_rate(read_once, data), best_rate(multiply_once, data));
  free(data);
}
