/* Prints the sum of the first, the middle and the last 32-bit word of each embedded tensor. */
#include <stdio.h>

#include "model.h"

int main(void)
{
    model_pack pack;
    model_tensor tensor;
    unsigned long long sum = 0;
    size_t index;

    if (model_open(&pack, NULL) != MODEL_OK)
        return 1;
    for (index = 0; model_tensor_at(&pack, index, &tensor) == MODEL_OK; index++) {
        const uint32_t *words = (const uint32_t *)tensor.data;
        const size_t count = tensor.nbytes / 4;

        sum += (unsigned long long)words[0] + words[count / 2] + words[count - 1];
    }
    printf("%llu\n", sum);
    return 0;
}
