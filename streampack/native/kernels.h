/* The kernels, as plain C that knows nothing of Python. No pointer has to be aligned. */
#ifndef STREAMPACK_KERNELS_H
#define STREAMPACK_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum encoding { F32, F16, BF16, FLOAT8, EXPONENT8 };

struct float_format {
    const char *name; /* numpy's or ml_dtypes' */
    enum encoding encoding;
    size_t size;
    uint32_t fraction_bits, bias;
    uint32_t largest_code; /* of a finite value */
    float largest;
    bool has_negative_zero; /* If not, that code is the NaN. */
};

/* A stretch of a tensor, viewed with this shape. Each index of the middle axis is a channel. */
struct channel_run {
    size_t repeats, channels, inner;
};

/* A matrix whose rows are contiguous, and start `pitch` bytes apart. */
struct rows {
    char *start;
    ptrdiff_t pitch;
};

/* `scale` times the product of two f32 matrices. The left one has `rows` rows of `rank` elements. The right one
 * has `rank` rows of `columns` elements, which start `right_pitch` elements apart. */
struct product {
    size_t rows, rank, columns, right_pitch;
    const char *left, *right;
    float scale;
};

/* The numbers of a block are counted in one row: its codes come first, and then these. */
enum { SCALES = 256, MINS = 272, D = 288, DMIN = 289, NUMBERS = 290 };

struct range {
    int32_t lowest, highest, bias;
};

/* A block type. recipes/block_formats.py explains the fields, and recipes/twins/blocks.py fills them. */
struct block_format {
    uint32_t length, size, group;
    struct range codes, scales;
    uint32_t has_offset, level_count, trial_count, nudge_count, piece_count;
    float levels[16], trials[64][2], nudges[16][2];
    struct {
        uint16_t number, shift, bits, byte, at;
    } pieces[640];
};

/* One table is compiled for each instruction set. All give the same bytes. */
struct kernels {
    const char *name;
    /* False if a value is not finite or is beyond the target's largest. The output then means nothing. */
    bool (*cast)(const struct float_format *from, const struct float_format *to, const char *input,
                 char *output, size_t count);
    /* Raises each channel's f32 in `largest` to its largest magnitude. NaN counts as the largest of all. */
    void (*find_largest)(const struct float_format *from, struct channel_run run, const char *input,
                         char *largest);
    /* Divides by each channel's f32 scale, and rounds to int8. */
    void (*quantize)(const struct float_format *from, struct channel_run run, const char *input,
                     const char *scales, char *output);
    /* Gives f32. `offsets` may be NULL. False if a result may not be finite, as for `cast`. */
    bool (*scale)(const struct float_format *from, struct channel_run run, const char *input,
                  const char *factors, const char *offsets, char *output);
    /* Gives f32. Each sum runs along the rank in order. False if a result may not be finite. */
    bool (*add_product)(const struct float_format *from, struct product product, const char *input, char *output);
    /* The input has `height` rows of `width` elements, each of 1, 2, 4 or 8 bytes. */
    void (*transpose)(struct rows input, struct rows output, size_t height, size_t width, size_t size);
    /* From f32. `importance` has as many numbers, or is NULL. False if a value is beyond the range of f16. */
    bool (*quantize_blocks)(const struct block_format *format, const char *input, const char *importance,
                            char *output, size_t blocks);
};

extern const struct kernels portable_kernels, avx2_kernels, avx512_kernels;

/* The last entry has no name. */
extern const struct float_format float_formats[];

/* NULL for an unknown name. */
const struct float_format *float_format_named(const char *name);

/* Whether all of its counts and indexes are within their arrays. */
bool is_valid_block_format(const struct block_format *format);

/* The tables that this CPU can run, from the fastest on. NULL after the last. */
const struct kernels *supported_kernels(size_t index);

#endif
