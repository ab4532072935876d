/* The compiler's vector types, and the few operations that C has no operator for. */
#ifndef STREAMPACK_VECTORS_H
#define STREAMPACK_VECTORS_H

#include <string.h>

#include "kernels.h"

/* A constant argument of such a function costs nothing, so one body serves several cases. */
#define INLINE static inline __attribute__((always_inline)) TARGET

typedef float f32s __attribute__((vector_size(4 * LANES)));
typedef int32_t i32s __attribute__((vector_size(4 * LANES)));
typedef uint32_t u32s __attribute__((vector_size(4 * LANES)));
typedef uint16_t u16s __attribute__((vector_size(2 * LANES)));
typedef uint8_t u8s __attribute__((vector_size(LANES)));

#ifndef WIDEN_U16
#define WIDEN_U16(halves) __builtin_convertvector(halves, u32s)
#endif
/* These two may give either zero for a pair of zeros. */
#ifndef MIN_F32
#define MIN_F32(a, b) choose((a) < (b), (u32s)(a), (u32s)(b))
#define MAX_F32(a, b) choose((a) > (b), (u32s)(a), (u32s)(b))
#endif
#ifndef MAX_I32
#define MAX_I32(a, b) choose((a) > (b), (u32s)(a), (u32s)(b))
#endif

#define F32_INFINITY 0x7F800000

INLINE uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE u32s repeated(uint32_t bits)
{
    return (u32s){0} + bits;
}

INLINE u32s choose(i32s condition, u32s yes, u32s no)
{
    return (yes & (u32s)condition) | (no & ~(u32s)condition);
}

/* Without their signs, the bits of floats order like integers, with infinity and then NaN on top. */
INLINE i32s magnitudes(f32s values)
{
    return (i32s)values & 0x7FFFFFFF;
}

INLINE i32s larger(i32s a, i32s b)
{
    return (i32s)MAX_I32(a, b);
}

INLINE int32_t largest_lane(i32s lanes)
{
    int32_t stored[LANES], largest = INT32_MIN;

    memcpy(stored, &lanes, sizeof stored);
    for (size_t lane = 0; lane < LANES; lane++)
        largest = stored[lane] > largest ? stored[lane] : largest;
    return largest;
}

/* Loads `count` unsigned numbers of `size` bytes each. The other lanes are zero. */
INLINE u32s load_codes(const char *input, size_t size, size_t count)
{
    u32s words = {0};
    u16s halves = {0};
    u8s bytes = {0};

    if (size == 4) {
        memcpy(&words, input, 4 * count);
        return words;
    }
    if (size == 2) {
        memcpy(&halves, input, 2 * count);
    } else {
        memcpy(&bytes, input, count);
        halves = __builtin_convertvector(bytes, u16s);
    }
    return (u32s)WIDEN_U16(halves);
}

/* Stores the low `size` bytes of the first `count` lanes. */
INLINE void store_codes(char *output, size_t size, size_t count, u32s words)
{
    const u16s halves = __builtin_convertvector(words, u16s);
    const u8s bytes = __builtin_convertvector(halves, u8s);

    if (size == 4)
        memcpy(output, &words, 4 * count);
    else if (size == 2)
        memcpy(output, &halves, 2 * count);
    else
        memcpy(output, &bytes, count);
}

/* Runs the statement for each vector of `total` elements, with `at` and `count` as its range.
 * The statement is compiled twice, so that `count` is a constant for all vectors but the last. */
#define EACH_VECTOR(total, ...)                      \
    do {                                             \
        size_t at = 0;                               \
        for (; (total) - at >= LANES; at += LANES) { \
            const size_t count = LANES;              \
            __VA_ARGS__;                             \
        }                                            \
        if (at < (total)) {                          \
            const size_t count = ((total) - at) % LANES; \
            __VA_ARGS__;                             \
        }                                            \
    } while (0)

#endif
