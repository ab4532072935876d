/* Adding the product of two thin matrices to a third, as merging a LoRA adapter does. */
#include "floats.h"

/* Each load from the right factor serves this many rows, whose sums do not wait for each other. */
enum { ROWS_AT_ONCE = 4 };

INLINE i32s add_product_to_rows(enum encoding source, struct float_format from, struct product product,
                                size_t row, size_t rows, const char *input, char *output, i32s largest)
{
    const char *left = product.left + 4 * row * product.rank;

    EACH_VECTOR(product.columns, {
        f32s sums[ROWS_AT_ONCE] = {0};
        for (size_t k = 0; k < product.rank; k++) {
            const f32s right = load_f32(product.right, k * product.right_pitch + at, count);
            _Pragma("GCC unroll 4")
            for (size_t i = 0; i < rows; i++) {
                float factor;
                memcpy(&factor, left + 4 * (i * product.rank + k), sizeof factor);
                sums[i] += factor * right;
            }
        }
        _Pragma("GCC unroll 4")
        for (size_t i = 0; i < rows; i++) {
            const size_t first = (row + i) * product.columns + at;
            const f32s values = load(source, from, input, first, count) + sums[i] * product.scale;
            largest = larger(largest, magnitudes(values));
            store_codes(output + 4 * first, 4, count, (u32s)values);
        }
    });
    return largest;
}

INLINE bool add_product_to(enum encoding source, struct float_format from, struct product product,
                           const char *input, char *output)
{
    i32s largest = {0};
    size_t row = 0;

    for (; product.rows - row >= ROWS_AT_ONCE; row += ROWS_AT_ONCE)
        largest = add_product_to_rows(source, from, product, row, ROWS_AT_ONCE, input, output, largest);
    for (; row < product.rows; row++)
        largest = add_product_to_rows(source, from, product, row, 1, input, output, largest);
    return largest_lane(largest) < F32_INFINITY;
}

static TARGET bool add_product(const struct float_format *from, struct product product, const char *input,
                               char *output)
{
    return FOR_ENCODING(from, add_product_to, *from, product, input, output);
}
