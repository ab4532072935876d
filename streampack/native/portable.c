/* The kernels for any CPU. Every 64-bit Arm has NEON, so there they are NEON's. */
#include "kernels.h"

#define TABLE portable_kernels
#define TARGET
#define LANES 4

#if defined(__aarch64__)
#include <arm_neon.h>

#define NAME "neon"
#define WIDEN_F16(halves) vcvt_f32_f16((float16x4_t)(halves))
#define ROUND_TO_F16(values) vcvt_f16_f32((float32x4_t)(values))
#define WIDEN_U16(halves) vmovl_u16((uint16x4_t)(halves))
#define MIN_F32(a, b) vminq_f32((float32x4_t)(a), (float32x4_t)(b))
#define MAX_F32(a, b) vmaxq_f32((float32x4_t)(a), (float32x4_t)(b))
#define MAX_I32(a, b) vmaxq_s32((int32x4_t)(a), (int32x4_t)(b))
#else
#define NAME "portable"
#endif

#include "table.h"
