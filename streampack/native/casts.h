/* Casts between float formats. One pass checks the range and converts. */
#include "floats.h"

INLINE bool cast_between(enum encoding target, enum encoding source, struct float_format from,
                         struct float_format to, const char *input, char *output, size_t total)
{
    i32s largest = {0};

    EACH_VECTOR(total, {
        const f32s values = load(source, from, input, at, count);
        largest = larger(largest, magnitudes(values));
        store(target, to, output, at, count, values);
    });
    return (uint32_t)largest_lane(largest) <= bits_of(to.largest);
}

INLINE bool cast_from(enum encoding source, struct float_format from, struct float_format to,
                      const char *input, char *output, size_t total)
{
    return FOR_ENCODING(&to, cast_between, source, from, to, input, output, total);
}

static TARGET bool cast(const struct float_format *from, const struct float_format *to, const char *input,
                        char *output, size_t total)
{
    return to->encoding != EXPONENT8 && FOR_ENCODING(from, cast_from, *from, *to, input, output, total);
}
