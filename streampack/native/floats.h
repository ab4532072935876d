/* Loading any float format as f32, which is exact, and storing f32 in one, with ties going to even. */
#ifndef STREAMPACK_FLOATS_H
#define STREAMPACK_FLOATS_H

#include "vectors.h"

/* Calls the function with the format's encoding as its first argument, and as a constant. */
#define FOR_ENCODING(format, function, ...)                          \
    ((format)->encoding == F32      ? function(F32, __VA_ARGS__)    \
     : (format)->encoding == F16    ? function(F16, __VA_ARGS__)    \
     : (format)->encoding == BF16   ? function(BF16, __VA_ARGS__)   \
     : (format)->encoding == FLOAT8 ? function(FLOAT8, __VA_ARGS__) \
                                    : function(EXPONENT8, __VA_ARGS__))

INLINE size_t size_of(enum encoding encoding)
{
    return encoding == F32 ? 4 : encoding == F16 || encoding == BF16 ? 2 : 1;
}

/* 2 to this power is the format's smallest number. It is given with the bias of f32. */
INLINE uint32_t least_exponent(struct float_format format)
{
    return 127 + 1 - format.bias - format.fraction_bits;
}

/* For a format with fewer exponents than f32, and no instruction of its own. */
INLINE f32s widen(struct float_format format, u32s codes)
{
    const uint32_t sign = 1u << (8 * format.size - 1);
    const i32s code = (i32s)(codes & (sign - 1));
    const u32s shifted = (u32s)code << (23 - format.fraction_bits);
    const f32s subnormal = __builtin_convertvector(code, f32s) * (f32s)repeated(least_exponent(format) << 23);
    u32s bits = choose(code < (int32_t)(1u << format.fraction_bits), (u32s)subnormal, shifted + ((127 - format.bias) << 23));

    bits = choose(code > (int32_t)format.largest_code, shifted | F32_INFINITY, bits);
    if (!format.has_negative_zero)
        bits = choose(codes == sign, repeated(F32_INFINITY + 1), bits);
    return (f32s)(bits | (codes & sign) << (32 - 8 * format.size));
}

INLINE u32s round_off(u32s bits, uint32_t dropped)
{
    return (bits + ((1u << (dropped - 1)) - 1) + (bits >> dropped & 1)) >> dropped;
}

/* The inverse of `widen`, for values within the format's range. */
INLINE u32s narrow(struct float_format format, f32s values)
{
    const i32s magnitude = magnitudes(values);
    const u32s normal = round_off((u32s)magnitude - ((127 - format.bias) << 23), 23 - format.fraction_bits);
    /* The last bit of this number is worth the format's smallest one, so adding it rounds a subnormal. */
    const u32s anchor = repeated((least_exponent(format) + 23) << 23);
    const u32s subnormal = (u32s)((f32s)magnitude + (f32s)anchor) - anchor;
    const u32s code = choose(magnitude < (int32_t)((128 - format.bias) << 23), subnormal, normal);
    const u32s sign = (u32s)values >> 31 << (8 * format.size - 1);

    return code | (format.has_negative_zero ? sign : sign & (u32s)(code != 0));
}

/* Loads `count` values from index `at` on. The other lanes are finite, and no larger than any value. */
INLINE f32s load(enum encoding encoding, struct float_format format, const char *input, size_t at, size_t count)
{
    input += at * size_of(encoding);
#ifdef WIDEN_F16
    if (encoding == F16) {
        u16s halves = {0};
        memcpy(&halves, input, 2 * count);
        return (f32s)WIDEN_F16(halves);
    }
#endif
    const u32s codes = load_codes(input, size_of(encoding), count);

    switch (encoding) {
    case F32:
        return (f32s)codes;
    case BF16:
        return (f32s)(codes << 16);
    case EXPONENT8:
        /* The lowest code is a subnormal of f32, and the highest is NaN. */
        return (f32s)(codes << 23 | ((u32s)((codes == 0) | (codes == 0xFF)) & 1 << 22));
    default:
        return widen(format, codes);
    }
}

INLINE f32s load_f32(const char *input, size_t at, size_t count)
{
    return (f32s)load_codes(input + 4 * at, 4, count);
}

/* The values must be within the format's range. EXPONENT8 cannot be stored. */
INLINE void store(enum encoding encoding, struct float_format format, char *output, size_t at, size_t count,
                  f32s values)
{
    output += at * size_of(encoding);
#ifdef ROUND_TO_F16
    if (encoding == F16) {
        const u16s halves = (u16s)ROUND_TO_F16(values);
        memcpy(output, &halves, 2 * count);
        return;
    }
#endif
    const u32s bits = (u32s)values;

    store_codes(output, size_of(encoding), count,
                encoding == F32 ? bits : encoding == BF16 ? round_off(bits, 16) : narrow(format, values));
}

#endif
