/* The twin of recipes/kernels/block_search.py, which explains the search. Each lane works on its own block,
 * so every sum has the same order on every CPU. */
#include "floats.h"

#define LARGEST_HALF 65504.0f
#define LARGEST_GROUP 32

INLINE f32s all(float value)
{
    return (f32s)repeated(bits_of(value));
}

INLINE f32s pick(i32s condition, f32s yes, f32s no)
{
    return (f32s)choose(condition, (u32s)yes, (u32s)no);
}

INLINE f32s clipped(f32s values, float lowest, float highest)
{
    const f32s raised = (f32s)MAX_F32(values, all(lowest));
    return (f32s)MIN_F32(raised, all(highest));
}

INLINE f32s over(f32s top, f32s bottom)
{
    return pick((f32s)magnitudes(bottom) > 1e-30f, top / bottom, all(0));
}

INLINE f32s rounded(f32s values, int32_t lowest, int32_t highest)
{
    return clipped(values, (float)lowest, (float)highest) + 0x1.8p23f - 0x1.8p23f;
}

INLINE f32s extreme_of(const f32s *values, size_t count)
{
    f32s extreme = values[0];

    for (size_t i = 1; i < count; i++)
        extreme = pick(magnitudes(values[i]) > magnitudes(extreme), values[i], extreme);
    return extreme;
}

/* What the nearest code stands for or, with `as_code`, that code. */
INLINE f32s nearest(const struct block_format *format, bool has_levels, bool as_code, f32s steps)
{
    if (!has_levels)
        return rounded(steps, format->codes.lowest, format->codes.highest);
    f32s found = all(as_code ? 0 : format->levels[0]);
#pragma GCC unroll 15
    for (size_t code = 1; code < 16; code++)
        found = pick(steps > (format->levels[code - 1] + format->levels[code]) / 2,
                     all(as_code ? (float)code : format->levels[code]), found);
    return found;
}

INLINE f32s fit(const struct block_format *format, bool has_levels, const f32s *x, const f32s *w)
{
    const f32s unit = over(all(1), extreme_of(x, format->group));
    f32s wx[LARGEST_GROUP], best = {0}, most = {0};

    for (size_t i = 0; i < format->group; i++)
        wx[i] = w[i] * x[i];
    for (size_t trial = 0; trial < format->trial_count; trial++) {
        const f32s factor = unit * format->trials[trial][0];
        f32s xq = {0}, qq = {0};

        for (size_t i = 0; i < format->group; i++) {
            const f32s q = nearest(format, has_levels, false, x[i] * factor);
            xq += wx[i] * q;
            qq += w[i] * q * q;
        }
        const f32s scale = over(xq, qq);
        const i32s is_better = scale * xq > most;
        best = pick(is_better, scale, best);
        most = pick(is_better, scale * xq, most);
    }
    return best;
}

INLINE f32s fit_with_offset(const struct block_format *format, const f32s *x, const f32s *w, f32s *offset)
{
    const bool is_capped = format->length > format->group;
    f32s y[LARGEST_GROUP], wy[LARGEST_GROUP], least = is_capped ? all(0) : x[0], span = {0}, sum_w = {0}, sum_y = {0};

    for (size_t i = 0; i < format->group; i++)
        least = pick(x[i] < least, x[i], least);
    least += 0.0f; /* This turns a negative zero into the other. */
    for (size_t i = 0; i < format->group; i++) {
        y[i] = x[i] - least;
        wy[i] = w[i] * y[i];
        span = pick(y[i] > span, y[i], span);
        sum_w += w[i];
        sum_y += wy[i];
    }
    const f32s unit = over(all(1), span);
    f32s best = span / (float)format->codes.highest, best_shift = {0}, most = all(-__builtin_inff());

    for (size_t trial = 0; trial < format->trial_count; trial++) {
        const f32s factor = unit * format->trials[trial][0];
        f32s sum_q = {0}, qq = {0}, yq = {0};

        for (size_t i = 0; i < format->group; i++) {
            const f32s q = nearest(format, false, false, y[i] * factor + format->trials[trial][1]);
            sum_q += w[i] * q;
            qq += w[i] * q * q;
            yq += wy[i] * q;
        }
        f32s shift = over(qq * sum_y - sum_q * yq, sum_w * qq - sum_q * sum_q);
        if (is_capped)
            shift = pick(shift > -least, -least, shift);
        const f32s scale = over(yq - shift * sum_q, qq);
        const f32s gain = scale * (yq - shift * sum_q) + shift * (sum_y + sum_y - shift * sum_w);
        const i32s is_better = (gain > most) & (scale > 0);
        best = pick(is_better, scale, best);
        best_shift = pick(is_better, shift, best_shift);
        most = pick(is_better, gain, most);
    }
    *offset = best_shift + least;
    return best;
}

/* Rounds to f16. It gives the result both as its bits and as f32. */
INLINE f32s half(f32s values, u32s *bits)
{
    const struct float_format format = {"", F16, 2, 10, 15, 0x7BFF, LARGEST_HALF, true};

    *bits = narrow(format, clipped(values, -LARGEST_HALF, LARGEST_HALF) + 0.0f);
    return widen(format, *bits);
}

/* Replaces the group's ideal `s` and `n` with the best integers near them. */
INLINE void nudge(const struct block_format *format, bool has_levels, const f32s *x, const f32s *w, f32s d,
                  f32s dmin, f32s *best_s, f32s *best_n)
{
    const f32s ideal_s = *best_s, ideal_n = *best_n;
    f32s least = all(__builtin_inff());

    for (size_t index = 0; index < format->nudge_count; index++) {
        const f32s s = rounded(ideal_s + format->nudges[index][0], format->scales.lowest, format->scales.highest);
        const f32s n = rounded(ideal_n + format->nudges[index][1], 0, format->scales.highest);
        const f32s step = d * s, lift = dmin * n, factor = over(all(1), step);
        f32s total = {0};

        for (size_t i = 0; i < format->group; i++) {
            const f32s error = step * nearest(format, has_levels, false, (x[i] + lift) * factor) - (x[i] + lift);
            total += w[i] * error * error;
        }
        const i32s is_better = total < least;
        *best_s = pick(is_better, s, *best_s);
        *best_n = pick(is_better, n, *best_n);
        least = pick(is_better, total, least);
    }
}

INLINE u32s integers(f32s values, int32_t bias)
{
    return (u32s)(__builtin_convertvector(values, i32s) + bias);
}

INLINE void search(const struct block_format *format, bool has_levels, const f32s *x, const f32s *w, u32s *numbers)
{
    const size_t size = format->group, groups = format->length / size;
    const struct range limits = format->scales;
    f32s scales[MINS - SCALES] = {0}, offsets[MINS - SCALES] = {0};

    for (size_t group = 0; group < groups; group++)
        scales[group] = format->has_offset ? fit_with_offset(format, x + group * size, w + group * size, &offsets[group])
                                           : fit(format, has_levels, x + group * size, w + group * size);
    const f32s d = half(extreme_of(scales, groups) / (float)(limits.lowest ? limits.lowest : limits.highest), &numbers[D]);
    const f32s dmin = half(extreme_of(offsets, groups) / (float)(groups > 1 ? -limits.highest : 1), &numbers[DMIN]);

    for (size_t group = 0; group < groups; group++) {
        f32s s = all(1), n = all(-1);

        if (groups > 1) {
            s = over(scales[group], d);
            n = over(-offsets[group], dmin);
            nudge(format, has_levels, x + group * size, w + group * size, d, dmin, &s, &n);
        }
        const f32s lift = dmin * n, factor = over(all(1), d * s);
        for (size_t i = group * size; i < (group + 1) * size; i++)
            numbers[i] = integers(nearest(format, has_levels, true, (x[i] + lift) * factor), format->codes.bias);
        numbers[SCALES + group] = integers(s, limits.bias);
        numbers[MINS + group] = integers(n, 0);
    }
}
