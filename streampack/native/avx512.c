/* The kernels for AVX-512. */
#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define TABLE avx512_kernels
#define NAME "avx512"
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,f16c")))
#define LANES 16
#define WIDEN_F16(halves) _mm512_cvtph_ps((__m256i)(halves))
#define ROUND_TO_F16(values) _mm512_cvtps_ph((__m512)(values), _MM_FROUND_TO_NEAREST_INT)
#define WIDEN_U16(halves) _mm512_cvtepu16_epi32((__m256i)(halves))
#define MIN_F32(a, b) _mm512_min_ps((__m512)(a), (__m512)(b))
#define MAX_F32(a, b) _mm512_max_ps((__m512)(a), (__m512)(b))
#define MAX_I32(a, b) _mm512_max_epi32((__m512i)(a), (__m512i)(b))

#include "table.h"
#endif
