#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#include "files.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#if defined(__linux__)
#include <sys/vfs.h>
#endif
#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#define EXT4 0xEF53
#define CACHE_LINE 64

size_t read_runs(int descriptor, const char *offsets, size_t count, size_t size, char *output, size_t pitch)
{
    size_t done = 0;

    for (int64_t offset; done < count; done++) {
        memcpy(&offset, offsets + done * sizeof offset, sizeof offset);
        if (pread(descriptor, output + done * pitch, size, (off_t)offset) != (ssize_t)size)
            break;
    }
    return done;
}

/* Only ext4 is known to gain. A network file system would wait for its server after each write. */
bool suits_direct_writes(const char *folder)
{
#if defined(__linux__)
    struct statfs status;
    return statfs(folder, &status) == 0 && status.f_type == EXT4;
#else
    (void)folder;
    return false;
#endif
}

/* Where a file system cannot allocate, posix_fallocate would write zeros, and so race with other threads. */
void preallocate(int descriptor, int64_t start, int64_t stop)
{
#if defined(__linux__)
    (void)!fallocate(descriptor, 0, (off_t)start, (off_t)(stop - start));
#else
    (void)descriptor, (void)start, (void)stop;
#endif
}

/* An ordinary store first reads the line that it overwrites, and evicts one that is still needed. */
void copy_past_cache(const char *input, char *output, size_t size)
{
    size_t done = 0;

#if defined(__SSE2__)
    const size_t lead = -(uintptr_t)output % CACHE_LINE;

    if (lead < size) {
        memcpy(output, input, lead);
        for (done = lead; size - done >= sizeof(__m128i); done += sizeof(__m128i))
            _mm_stream_si128((void *)(output + done), _mm_loadu_si128((const void *)(input + done)));
        _mm_sfence();
    }
#endif
    memcpy(output + done, input + done, size - done);
}
