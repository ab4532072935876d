// Links two models into one C++ program, and prints the first value of "w" in each.
#include <cstdio>

#include "decoder.h"
#include "encoder.h"

int main(int argc, char **argv)
{
    encoder_pack encoder;
    decoder_pack decoder;
    encoder_tensor first;
    decoder_tensor second;

    if (argc != 3 || encoder_open(&encoder, argv[1]) || decoder_open(&decoder, argv[2]))
        return 1;
    if (encoder_find(&encoder, "w", &first) || decoder_find(&decoder, "w", &second))
        return 2;
    std::printf("%g %g\n", *static_cast<const float *>(first.data), *static_cast<const float *>(second.data));
    encoder_close(&encoder);
    decoder_close(&decoder);
}
