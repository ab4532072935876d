/*
 * latest FOLDER
 * For each line of input, opens the folder's newest build, or after "own" that of the program. It prints the
 * status, and then that of model_verify, the source's checksum, and CRC-32s of the tensors and of the graph.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static uint32_t table[256];

static uint32_t crc32(uint32_t crc, const void *bytes, size_t count)
{
    size_t index;

    for (crc = ~crc, index = 0; index < count; index++)
        crc = crc >> 8 ^ table[(crc ^ ((const unsigned char *)bytes)[index]) & 255];
    return ~crc;
}

static void describe(const model_pack *pack)
{
    const size_t size = model_graph_size_of(pack);
    void *graph = malloc(size ? size : 1);
    model_tensor tensor;
    uint32_t crc = 0;
    size_t index;

    for (index = 0; model_tensor_at(pack, index, &tensor) == MODEL_OK; index++) {
        crc = crc32(crc, tensor.data, tensor.nbytes);
        if (tensor.scales)
            crc = crc32(crc, tensor.scales, sizeof(float) * (size_t)tensor.shape[tensor.scale_axis]);
    }
    if (model_graph_of(pack, graph, size) != (size ? MODEL_OK : MODEL_ERROR_NOT_FOUND))
        exit(2);
    printf(" %d %s %lu %lu", (int)model_verify(pack), model_source_checksum_of(pack), (unsigned long)crc,
           (unsigned long)crc32(0, graph, size));
    free(graph);
}

int main(int argc, char **argv)
{
    char line[16];
    uint32_t byte, bit;

    for (byte = 0; byte < 256; byte++)
        for (table[byte] = byte, bit = 0; bit < 8; bit++)
            table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xEDB88320u : 0);
    while (fgets(line, sizeof line, stdin)) {
        model_pack pack;
#ifdef MODEL_EMBEDDED
        const model_status status = model_open(&pack, argv[argc - 1]);
#else
        const model_status status = (strcmp(line, "own\n") ? model_open_latest : model_open)(&pack, argv[argc - 1]);
#endif

        printf("%d", (int)status);
        if (status == MODEL_OK)
            describe(&pack);
        model_close(&pack);
        model_close(&pack);
        if (model_verify(&pack) != MODEL_ERROR_ARGUMENT || model_source_checksum_of(&pack))
            return 3;
        puts("");
        fflush(stdout);
    }
    return 0;
}
