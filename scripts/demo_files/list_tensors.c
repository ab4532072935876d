/* Prints the first tensors of the pack in the folder argv[1]. */
#include <stdio.h>

#include "model.h"

int main(int argc, char **argv)
{
    model_pack pack;
    model_tensor tensor;
    model_status status = model_open(&pack, argc > 1 ? argv[1] : ".");
    size_t index, i;

    if (status != MODEL_OK) {
        fprintf(stderr, "%s: %s\n", model_data_file(), model_status_text(status));
        return 1;
    }
    printf("%zu tensors, a graph of %zu bytes, source %s\n", model_tensor_count(), model_graph_size(),
           model_source_checksum());
    for (index = 0; index < 4 && model_tensor_at(&pack, index, &tensor) == MODEL_OK; index++) {
        printf("  %-16s %-8s [", tensor.name, model_dtype_name(tensor.dtype));
        for (i = 0; i < tensor.rank; i++)
            printf("%s%lld", i ? ", " : "", (long long)tensor.shape[i]);
        printf("]  starts with");
        for (i = 0; i < 8 && i < tensor.nbytes; i++)
            printf(" %02x", ((const unsigned char *)tensor.data)[i]);
        printf("\n");
    }
    model_close(&pack);
    return 0;
}
