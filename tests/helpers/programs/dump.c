/* Prints everything that the generated API offers, for a test to compare with Python's view. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static void print_hex(const void *bytes, size_t count)
{
    size_t index;

    for (index = 0; index < count; index++)
        printf("%02x", ((const unsigned char *)bytes)[index]);
}

static int print_tensor(const model_pack *pack, size_t index)
{
    model_tensor tensor, found;
    size_t axis;

    if (model_tensor_at(pack, index, &tensor) != MODEL_OK)
        return 0;
    if (strlen(tensor.name) == tensor.name_length
        && (model_find(pack, tensor.name, &found) != MODEL_OK || found.name != tensor.name))
        return 0;
    printf("%s[\"", index ? "," : "");
    print_hex(tensor.name, tensor.name_length);
    printf("\",\"%s\",[", model_dtype_name(tensor.dtype));
    for (axis = 0; axis < tensor.rank; axis++)
        printf("%s%lld", axis ? "," : "", (long long)tensor.shape[axis]);
    printf("],\"");
    print_hex(tensor.data, tensor.nbytes);
    printf("\",%d]", (int)((uintptr_t)tensor.data % 64));
    return 1;
}

int main(int argc, char **argv)
{
    model_pack pack;
    model_tensor none;
    const model_status status = model_open(&pack, argc > 1 ? argv[1] : NULL);
    const size_t graph_size = model_graph_size();
    void *graph;
    size_t index;

    if (status != MODEL_OK) {
        puts(model_status_text(status));
        model_close(&pack);
        return 1;
    }
    printf("{\"checksum\":\"%s\",\"data_file\":\"%s\",\"tensors\":[", model_source_checksum(), model_data_file());
    for (index = 0; index < model_tensor_count(); index++)
        if (!print_tensor(&pack, index))
            return 2;
    graph = malloc(graph_size + 1);
    if (model_graph(graph, graph_size) != (graph_size ? MODEL_OK : MODEL_ERROR_NOT_FOUND))
        return 3;
    if (graph_size && model_graph(graph, graph_size - 1) != MODEL_ERROR_ARGUMENT)
        return 4;
    printf("],\"graph\":\"");
    print_hex(graph, graph_size);
    puts("\"}");
    free(graph);
    if (model_find(&pack, "no such tensor", &none) != MODEL_ERROR_NOT_FOUND
        || model_tensor_at(&pack, model_tensor_count(), &none) != MODEL_ERROR_NOT_FOUND)
        return 5;
    model_close(&pack);
    model_close(&pack);
    return model_tensor_at(&pack, 0, &none) == MODEL_ERROR_ARGUMENT ? 0 : 6;
}
