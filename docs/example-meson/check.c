/* Checks the weights that are in the program, and prints the checksum of the model that they came from. */
#include <stdio.h>

#include "model.h"

int main(void)
{
    model_pack pack;
    model_status status = model_open(&pack, NULL);

    if (status == MODEL_OK)
        status = model_verify(&pack);
    puts(status == MODEL_OK ? model_source_checksum() : model_status_text(status));
    model_close(&pack);
    return status;
}
