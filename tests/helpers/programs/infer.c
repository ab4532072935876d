/*
 * infer FOLDER OUTPUT_NAME OUTPUT_FILE [INPUT_NAME INPUT_FILE]...
 * An input file has 64-bit numbers for the type, the rank and each dimension, and then the values.
 */
#include <stdio.h>

#include "model_ort.h"

#define MOST_INPUTS 4

static const OrtApi *ort;

static void check(OrtStatus *status)
{
    if (status) {
        puts(ort->GetErrorMessage(status));
        exit(1);
    }
}

static OrtValue *read_input(const char *path)
{
    static int64_t files[MOST_INPUTS][1 << 14];
    static int used;
    int64_t *words = files[used++];
    FILE *file = fopen(path, "rb");
    const size_t size = fread(words, 1, sizeof files[0], file), rank = (size_t)words[1];
    OrtMemoryInfo *memory;
    OrtValue *value;

    fclose(file);
    check(ort->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &memory));
    check(ort->CreateTensorWithDataAsOrtValue(memory, words + 2 + rank, size - 8 * (2 + rank), words + 2, rank,
                                              (ONNXTensorElementDataType)words[0], &value));
    return value;
}

int main(int argc, char **argv)
{
    const char *names[MOST_INPUTS], *output_name = argv[2];
    const OrtValue *inputs[MOST_INPUTS];
    OrtValue *output = NULL;
    OrtTensorTypeAndShapeInfo *info;
    OrtSessionOptions *options;
    OrtSession *session;
    OrtEnv *env;
    size_t count = 0, elements;
    void *values;
    FILE *file;
    int index;

    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "infer", &env));
    check(ort->CreateSessionOptions(&options));
    /* Otherwise each release rounds the activations of an int8 MatMul in its own way. */
    check(ort->AddSessionConfigEntry(options, "session.qdq_matmulnbits_accuracy_level", "1"));
    check(model_ort_session(ort, env, options, argv[1], &session));
    for (index = 4; index < argc; index += 2, count++) {
        names[count] = argv[index];
        inputs[count] = read_input(argv[index + 1]);
    }
    check(ort->Run(session, NULL, names, inputs, count, &output_name, 1, &output));
    check(ort->GetTensorTypeAndShape(output, &info));
    check(ort->GetTensorShapeElementCount(info, &elements));
    check(ort->GetTensorMutableData(output, &values));
    file = fopen(argv[3], "wb");
    fwrite(values, sizeof(float), elements, file);
    ort->ReleaseSession(session);
    ort->ReleaseEnv(env);
    return fclose(file);
}
