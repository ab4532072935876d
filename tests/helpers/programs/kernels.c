/* Runs the kernels for a test on another machine, or under an emulator.
 *
 * A request is a line with a kernel's name, two formats, five numbers and the count of its buffers. Each buffer
 * follows as a line with its misalignment and size, and then its bytes. The answer is the kernel's result as
 * one byte, and then the last buffer.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

int main(void)
{
    const struct kernels *kernels = supported_kernels(0);
    char line[256], name[32], source[32], target[32], *blocks[4], *buffers[4];
    size_t n[5], count, sizes[4], shift;

    printf("%s\n", kernels->name);
    while (fflush(stdout) == 0 && fgets(line, sizeof line, stdin)) {
        if (sscanf(line, "%31s %31s %31s %zu %zu %zu %zu %zu %zu", name, source, target, &n[0], &n[1], &n[2],
                   &n[3], &n[4], &count) != 9)
            return 1;
        for (size_t i = 0; i < count; i++) {
            if (!fgets(line, sizeof line, stdin) || sscanf(line, "%zu %zu", &shift, &sizes[i]) != 2)
                return 1;
            buffers[i] = (blocks[i] = malloc(shift + sizes[i] + 1)) + shift;
            if (fread(buffers[i], 1, sizes[i], stdin) != sizes[i])
                return 1;
        }

        const struct float_format *from = float_format_named(source);
        const struct channel_run run = {n[0], n[1], n[2]};
        char *input = buffers[0], *output = buffers[count - 1];
        bool result = true;
        if (strcmp(name, "cast") == 0)
            result = kernels->cast(from, float_format_named(target), input, output, sizes[0] / from->size);
        else if (strcmp(name, "find_largest") == 0)
            kernels->find_largest(from, run, input, output);
        else if (strcmp(name, "quantize") == 0)
            kernels->quantize(from, run, input, buffers[1], output);
        else if (strcmp(name, "scale") == 0)
            result = kernels->scale(from, run, input, buffers[1], sizes[2] ? buffers[2] : NULL, output);
        else if (strcmp(name, "add_product") == 0) {
            struct product product = {n[0], n[1], n[2], sizes[2] / 4 / n[1], buffers[1], buffers[2] + 4 * n[3], 0};
            memcpy(&product.scale, &n[4], sizeof product.scale);
            result = kernels->add_product(from, product, input, output);
        } else if (strcmp(name, "quantize_blocks") == 0) {
            static struct block_format format;
            memcpy(&format, input, sizeof format);
            result = kernels->quantize_blocks(&format, buffers[1], sizes[2] ? buffers[2] : NULL, output,
                                              sizes[3] / format.size);
        } else
            kernels->transpose((struct rows){input, (ptrdiff_t)n[0]}, (struct rows){output, (ptrdiff_t)n[1]},
                               n[2], n[3], n[4]);

        putchar(result);
        fwrite(output, 1, sizes[count - 1], stdout);
        for (size_t i = 0; i < count; i++)
            free(blocks[i]);
    }
    return 0;
}
