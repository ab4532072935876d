/* The kernels for AVX2. */
#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define TABLE avx2_kernels
#define NAME "avx2"
#define TARGET __attribute__((target("avx2,f16c")))
#define LANES 8
#define WIDEN_F16(halves) _mm256_cvtph_ps((__m128i)(halves))
#define ROUND_TO_F16(values) _mm256_cvtps_ph((__m256)(values), _MM_FROUND_TO_NEAREST_INT)
#define WIDEN_U16(halves) _mm256_cvtepu16_epi32((__m128i)(halves))
#define MIN_F32(a, b) _mm256_min_ps((__m256)(a), (__m256)(b))
#define MAX_F32(a, b) _mm256_max_ps((__m256)(a), (__m256)(b))
#define MAX_I32(a, b) _mm256_max_epi32((__m256i)(a), (__m256i)(b))

#include "table.h"
#endif
