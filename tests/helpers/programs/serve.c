/*
 * serve FOLDER
 * For each line of input, tries to load the newest build. It prints the status, and what the session that it
 * then has gives for an input of ones. The input's and the output's names and shapes come from the API.
 */
#include <stdio.h>

#include "model_ort.h"

static const OrtApi *ort;

static void check(OrtStatus *status)
{
    if (status) {
        fputs(ort->GetErrorMessage(status), stderr);
        exit(1);
    }
}

static void print_output(OrtSession *session)
{
    static float ones[1024];
    model_value_info in, out;
    OrtValue *input, *output = NULL;
    OrtMemoryInfo *memory;
    void *values;
    int64_t index;

    if (model_input_at(0, &in) != MODEL_OK || model_output_at(0, &out) != MODEL_OK)
        exit(2);
    for (index = 0; index < in.shape[1]; index++)
        ones[index] = 1;
    check(ort->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &memory));
    check(ort->CreateTensorWithDataAsOrtValue(memory, ones, sizeof ones, in.shape, in.rank,
                                              (ONNXTensorElementDataType)in.dtype, &input));
    check(ort->Run(session, NULL, &in.name, (const OrtValue *const *)&input, 1, &out.name, 1, &output));
    check(ort->GetTensorMutableData(output, &values));
    for (index = 0; index < out.shape[1]; index++)
        printf(" %.9g", (double)((const float *)values)[index]);
    ort->ReleaseValue(output);
    ort->ReleaseValue(input);
    ort->ReleaseMemoryInfo(memory);
}

int main(int argc, char **argv)
{
    OrtSession *session = NULL, *newer;
    OrtStatus *error;
    OrtEnv *env;
    char line[16];

    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "serve", &env));
    while (fgets(line, sizeof line, stdin)) {
        const model_status status = model_ort_session_latest(ort, env, NULL, argv[argc - 1], &newer, &error);

        if ((status == MODEL_OK) != (newer != NULL) || (status == MODEL_ERROR_RUNTIME) != (error != NULL))
            return 3;
        if (newer) {
            ort->ReleaseSession(session);
            session = newer;
        }
        ort->ReleaseStatus(error);
        printf("%d", (int)status);
        if (session)
            print_output(session);
        puts("");
        fflush(stdout);
    }
    return 0;
}
