/* The kernels that have a number for each channel: both passes of int8, and scaling.
 *
 * If a channel has one element in each repeat, a vector holds several channels. Otherwise it lies in one.
 */
#include "floats.h"

/* Runs the statement for each row of `length` elements, which starts at `first` and in `channel`. */
#define EACH_ROW(run, ...)                                                               \
    do {                                                                                 \
        const size_t length = (run).inner == 1 ? (run).channels : (run).inner;           \
        const size_t rows = (run).inner == 1 ? 1 : (run).channels;                       \
        for (size_t repeat = 0, first = 0; repeat < (run).repeats; repeat++)             \
            for (size_t channel = 0; channel < rows; channel++, first += length) {       \
                __VA_ARGS__;                                                             \
            }                                                                            \
    } while (0)

/* The number of each lane's channel. */
INLINE f32s of_channels(const char *numbers, struct channel_run run, size_t channel, size_t at, size_t count)
{
    uint32_t bits;

    if (run.inner == 1)
        return load_f32(numbers, at, count);
    memcpy(&bits, numbers + 4 * channel, sizeof bits);
    return (f32s)repeated(bits);
}

INLINE void find_largest_in(enum encoding source, struct float_format from, struct channel_run run,
                            const char *input, char *largest)
{
    EACH_ROW(run, {
        if (run.inner == 1) {
            EACH_VECTOR(length, {
                const i32s found = magnitudes(load(source, from, input, first + at, count));
                store_codes(largest + 4 * at, 4, count, (u32s)larger(found, (i32s)load_f32(largest, at, count)));
            });
        } else {
            i32s lanes = (i32s)of_channels(largest, run, channel, 0, 1);
            EACH_VECTOR(length, lanes = larger(lanes, magnitudes(load(source, from, input, first + at, count))));
            const int32_t found = largest_lane(lanes);
            memcpy(largest + 4 * channel, &found, sizeof found);
        }
    });
}

static TARGET void find_largest(const struct float_format *from, struct channel_run run, const char *input,
                                char *largest)
{
    FOR_ENCODING(from, find_largest_in, *from, run, input, largest);
}

INLINE void quantize_from(enum encoding source, struct float_format from, struct channel_run run,
                          const char *input, const char *scales, char *output)
{
    EACH_ROW(run, EACH_VECTOR(length, {
        const f32s steps = load(source, from, input, first + at, count) / of_channels(scales, run, channel, at, count);
        /* Adding this leaves the nearest integer in the low bits, in two's complement. */
        store_codes(output + first + at, 1, count, (u32s)(steps + 0x1.8p23f));
    }));
}

static TARGET void quantize(const struct float_format *from, struct channel_run run, const char *input,
                            const char *scales, char *output)
{
    FOR_ENCODING(from, quantize_from, *from, run, input, scales, output);
}

INLINE bool scale_from(enum encoding source, struct float_format from, struct channel_run run,
                       const char *input, const char *factors, const char *offsets, char *output)
{
    i32s largest = {0};

    EACH_ROW(run, EACH_VECTOR(length, {
        f32s values = load(source, from, input, first + at, count) * of_channels(factors, run, channel, at, count);
        if (offsets)
            values += of_channels(offsets, run, channel, at, count);
        largest = larger(largest, magnitudes(values));
        store_codes(output + 4 * (first + at), 4, count, (u32s)values);
    }));
    return largest_lane(largest) < F32_INFINITY;
}

static TARGET bool scale(const struct float_format *from, struct channel_run run, const char *input,
                         const char *factors, const char *offsets, char *output)
{
    return FOR_ENCODING(from, scale_from, *from, run, input, factors, offsets, output);
}
