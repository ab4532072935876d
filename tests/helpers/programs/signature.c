/* Prints the graph's inputs and outputs, one on each line. */
#include <stdio.h>

#include "model.h"

static void print(const char *kind, const model_value_info *value)
{
    size_t axis;

    printf("%s|%s|%s|%d", kind, value->name, model_dtype_name(value->dtype), value->has_shape);
    for (axis = 0; axis < value->rank; axis++)
        printf("|%lld:%s", (long long)value->shape[axis], value->axis_names[axis]);
    puts("");
}

int main(void)
{
    model_value_info value;
    size_t inputs, outputs;

    for (inputs = 0; model_input_at(inputs, &value) == MODEL_OK; inputs++)
        print("in", &value);
    for (outputs = 0; model_output_at(outputs, &value) == MODEL_OK; outputs++)
        print("out", &value);
    return inputs != model_input_count() || outputs != model_output_count()
           || model_input_at(0, NULL) != MODEL_ERROR_ARGUMENT;
}
