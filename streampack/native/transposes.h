/* Transposing a matrix in tiles, each of which reads and writes whole cache lines. */
#ifndef STREAMPACK_TRANSPOSES_H
#define STREAMPACK_TRANSPOSES_H

#include "vectors.h"

#define CACHE_LINE 64

typedef uint8_t line __attribute__((vector_size(16)));

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (line){__VA_ARGS__})
#endif

/* Where byte `n` comes from, if elements of `size` bytes are taken from two vectors in turn. */
#define ORIGIN(n, size, start) ((start) + (n) / (2 * (size)) * (size) + (n) % (size) + (n) / (size) % 2 * 16)
#define ORIGINS(n, ...) \
    ORIGIN(n, __VA_ARGS__), ORIGIN(n + 1, __VA_ARGS__), ORIGIN(n + 2, __VA_ARGS__), ORIGIN(n + 3, __VA_ARGS__)
#define INTERLEAVE(a, b, ...)                                                                \
    SHUFFLE(a, b, ORIGINS(0, __VA_ARGS__), ORIGINS(4, __VA_ARGS__), ORIGINS(8, __VA_ARGS__), \
            ORIGINS(12, __VA_ARGS__))
#define INTERLEAVE_FROM(start, a, b, size)      \
    ((size) == 1   ? INTERLEAVE(a, b, 1, start) \
     : (size) == 2 ? INTERLEAVE(a, b, 2, start) \
     : (size) == 4 ? INTERLEAVE(a, b, 4, start) \
                   : INTERLEAVE(a, b, 8, start))

INLINE char *element(struct rows matrix, size_t row, size_t column, size_t size)
{
    return matrix.start + (ptrdiff_t)row * matrix.pitch + column * size;
}

/* A square whose rows are one vector each. Interleaving its two halves log2(side) times transposes it. */
INLINE void transpose_square(struct rows input, struct rows output, size_t top, size_t left, size_t size)
{
    const size_t side = sizeof(line) / size;
    line rows[sizeof(line)], mixed[sizeof(line)];

#pragma GCC unroll 16
    for (size_t row = 0; row < side; row++)
        memcpy(&rows[row], element(input, top + row, left, size), sizeof(line));
#pragma GCC unroll 4
    for (size_t done = 1; done < side; done *= 2) {
#pragma GCC unroll 8
        for (size_t row = 0; row < side / 2; row++) {
            mixed[2 * row] = INTERLEAVE_FROM(0, rows[row], rows[row + side / 2], size);
            mixed[2 * row + 1] = INTERLEAVE_FROM(8, rows[row], rows[row + side / 2], size);
        }
#pragma GCC unroll 16
        for (size_t row = 0; row < side; row++)
            rows[row] = mixed[row];
    }
#pragma GCC unroll 16
    for (size_t row = 0; row < side; row++)
        memcpy(element(output, left + row, top, size), &rows[row], sizeof(line));
}

INLINE size_t smaller(size_t a, size_t b)
{
    return a < b ? a : b;
}

/* A strip of the input is one cache line wide, so it becomes a few output rows that are written in order. */
INLINE void transpose_strip(struct rows input, struct rows output, size_t height, size_t left, size_t right,
                            size_t size)
{
    const size_t side = sizeof(line) / size, tile = CACHE_LINE / size;

    for (size_t top = 0; top < height; top += tile)
        for (size_t column = left; column < right; column += side)
            for (size_t row = top; row < smaller(top + tile, height); row += side)
                transpose_square(input, output, row, column, size);
}

INLINE void transpose_sized(struct rows input, struct rows output, size_t height, size_t width, size_t size)
{
    const size_t side = sizeof(line) / size, tile = CACHE_LINE / size;
    const size_t square_height = height - height % side, square_width = width - width % side;

    for (size_t left = 0; left < square_width; left += tile)
        transpose_strip(input, output, square_height, left, smaller(left + tile, square_width), size);
    for (size_t row = 0; row < height; row++)
        for (size_t column = row < square_height ? square_width : 0; column < width; column++)
            memcpy(element(output, column, row, size), element(input, row, column, size), size);
}

static TARGET void transpose(struct rows input, struct rows output, size_t height, size_t width, size_t size)
{
    if (size == 1)
        transpose_sized(input, output, height, width, 1);
    else if (size == 2)
        transpose_sized(input, output, height, width, 2);
    else if (size == 4)
        transpose_sized(input, output, height, width, 4);
    else
        transpose_sized(input, output, height, width, 8);
}

#endif
