/* Prints the embedding of the token ids on the command line: the mean of their hidden states. */
#include <stdio.h>
#include <stdlib.h>

#include "minilm_ort.h"

#define MOST_TOKENS 512
#define WIDTH 384

static const OrtApi *ort;

static void check(OrtStatus *status)
{
    if (status) {
        fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
        exit(1);
    }
}

int main(int argc, char **argv)
{
    static int64_t feeds[3][MOST_TOKENS];
    const char *input_names[] = {"input_ids", "attention_mask", "token_type_ids"};
    const char *output_name = "last_hidden_state";
    const int tokens = argc - 1;
    const int64_t shape[] = {1, tokens};
    OrtValue *inputs[3], *output = NULL;
    OrtMemoryInfo *memory;
    OrtSession *session;
    OrtEnv *env;
    void *states;

    if (tokens < 1 || tokens > MOST_TOKENS) {
        fprintf(stderr, "usage: embed TOKEN_ID...\n");
        return 2;
    }
    for (int token = 0; token < tokens; token++) {
        feeds[0][token] = atoi(argv[token + 1]);
        feeds[1][token] = 1;
    }

    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "embed", &env));
    check(minilm_ort_session(ort, env, NULL, NULL, &session));

    check(ort->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &memory));
    for (int input = 0; input < 3; input++)
        check(ort->CreateTensorWithDataAsOrtValue(memory, feeds[input], (size_t)tokens * sizeof(int64_t), shape, 2,
                                                  ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, &inputs[input]));
    check(ort->Run(session, NULL, input_names, (const OrtValue *const *)inputs, 3, &output_name, 1, &output));
    check(ort->GetTensorMutableData(output, &states));

    for (int column = 0; column < WIDTH; column++) {
        double sum = 0;
        for (int token = 0; token < tokens; token++)
            sum += ((const float *)states)[token * WIDTH + column];
        printf("%.6f\n", sum / tokens);
    }

    ort->ReleaseValue(output);
    for (int input = 0; input < 3; input++)
        ort->ReleaseValue(inputs[input]);
    ort->ReleaseMemoryInfo(memory);
    ort->ReleaseSession(session);
    ort->ReleaseEnv(env);
    return 0;
}
