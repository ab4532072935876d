/* Block quantization: bringing a block into each lane, weighting its errors, and packing what the search finds. */
#include "block_search.h"
#include "transposes.h"

#define EVENNESS 8.0f
#define LEAST_IMPORTANCE 0x1p-16f

/* Lanes beyond `count` get zeros. */
INLINE void load_blocks(const char *input, size_t length, size_t count, f32s *lanes)
{
    if (count < LANES)
        memset(lanes, 0, length * sizeof *lanes);
    transpose((struct rows){(char *)input, (ptrdiff_t)(4 * length)}, (struct rows){(char *)lanes, sizeof *lanes}, count,
              length, 4);
}

/* With `is_given`, `w` starts as the importance. False if a value is out of range. */
INLINE bool weigh(const struct block_format *format, const f32s *x, f32s *w, bool is_given)
{
    f32s total = {0};
    i32s largest = {0}, most_important = {0};

    for (size_t first = 0; first < format->length; first += format->group) {
        f32s part = {0};
        for (size_t i = first; i < first + format->group; i++) {
            part += (f32s)magnitudes(x[i]);
            largest = larger(largest, magnitudes(x[i]));
            if (is_given)
                most_important = larger(most_important, (i32s)w[i]);
        }
        total += part;
    }
    const f32s unit = over(all(1), total / (float)format->length), share = over(all(1), (f32s)most_important);

    for (size_t i = 0; i < format->length; i++) {
        const f32s weight = (f32s)magnitudes(x[i]) * unit + EVENNESS;
        w[i] = is_given ? weight * (w[i] * share + LEAST_IMPORTANCE) : weight;
    }
    return (uint32_t)largest_lane(largest) <= bits_of(LARGEST_HALF);
}

INLINE void store_blocks(const struct block_format *format, const u32s *numbers, size_t count, char *output)
{
    u32s words[SCALES];
    char bytes[SCALES][LANES];

    memset(words, 0, format->size * sizeof *words);
    for (size_t i = 0; i < format->piece_count; i++)
        words[format->pieces[i].byte] |=
            (numbers[format->pieces[i].number] >> format->pieces[i].shift & ((1u << format->pieces[i].bits) - 1))
            << format->pieces[i].at;
    for (size_t byte = 0; byte < format->size; byte++)
        store_codes(bytes[byte], 1, LANES, words[byte]);
    transpose((struct rows){bytes[0], LANES}, (struct rows){output, format->size}, format->size, count, 1);
}

static TARGET bool quantize_blocks(const struct block_format *format, const char *input, const char *importance,
                                   char *output, size_t blocks)
{
    f32s x[SCALES], w[SCALES];
    u32s numbers[NUMBERS] = {0};

    for (size_t first = 0; first < blocks; first += LANES) {
        const size_t count = smaller(LANES, blocks - first), offset = 4 * first * format->length;

        load_blocks(input + offset, format->length, count, x);
        if (importance)
            load_blocks(importance + offset, format->length, count, w);
        if (!weigh(format, x, w, importance != NULL))
            return false;
        if (format->level_count)
            search(format, true, x, w, numbers);
        else
            search(format, false, x, w, numbers);
        store_blocks(format, numbers, count, output + first * format->size);
    }
    return true;
}
