/* Finding and checking formats, and the kernels that the CPU can run. */
#include "kernels.h"

#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || defined(__FAST_MATH__) || __FLT_EVAL_METHOD__ == 2
#error "the kernels need a little-endian CPU and exact IEEE arithmetic"
#endif

const struct float_format float_formats[] = {
    {"float32", F32, 4, 23, 127, 0x7F7FFFFF, 0x1.fffffep127f, true},
    {"float16", F16, 2, 10, 15, 0x7BFF, 65504.0f, true},
    {"bfloat16", BF16, 2, 7, 127, 0x7F7F, 0x1.fep127f, true},
    {"float8_e4m3fn", FLOAT8, 1, 3, 7, 0x7E, 448.0f, true},
    {"float8_e4m3fnuz", FLOAT8, 1, 3, 8, 0x7F, 240.0f, false},
    {"float8_e5m2", FLOAT8, 1, 2, 15, 0x7B, 57344.0f, true},
    {"float8_e5m2fnuz", FLOAT8, 1, 2, 16, 0x7F, 57344.0f, false},
    {"float8_e8m0fnu", EXPONENT8, 1, 0, 127, 0xFE, 0x1p127f, false},
    {0},
};

const struct float_format *float_format_named(const char *name)
{
    for (const struct float_format *format = float_formats; format->name; format++)
        if (strcmp(format->name, name) == 0)
            return format;
    return NULL;
}

#define LENGTH_OF(array) (sizeof(array) / sizeof *(array))

bool is_valid_block_format(const struct block_format *format)
{
    if (!format->group || format->group > 32 || !format->length || format->length > SCALES ||
        format->length % format->group || format->length / format->group > MINS - SCALES || !format->size ||
        format->size > SCALES || format->level_count > LENGTH_OF(format->levels) ||
        format->trial_count > LENGTH_OF(format->trials) || format->nudge_count > LENGTH_OF(format->nudges) ||
        format->piece_count > LENGTH_OF(format->pieces))
        return false;
    for (size_t i = 0; i < format->piece_count; i++)
        if (format->pieces[i].number >= NUMBERS || format->pieces[i].byte >= format->size ||
            format->pieces[i].shift > 8 || format->pieces[i].bits + format->pieces[i].at > 8)
            return false;
    return true;
}

const struct kernels *supported_kernels(size_t index)
{
    const struct kernels *found[3];
    size_t count = 0;

#if defined(__x86_64__)
    /* Only recent compilers know F16C in __builtin_cpu_supports. */
    unsigned eax, ebx, ecx, edx;
    const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);

    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") && has_f16c)
        found[count++] = &avx512_kernels;
    if (__builtin_cpu_supports("avx2") && has_f16c)
        found[count++] = &avx2_kernels;
#endif
    found[count++] = &portable_kernels;
    return index < count ? found[index] : NULL;
}
