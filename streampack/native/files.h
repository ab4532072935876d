/* What reading in short runs and writing past the page cache need, and Python has no quick call for. */
#ifndef STREAMPACK_FILES_H
#define STREAMPACK_FILES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Stops at the first short read or error, and returns how many runs came before. `offsets` are int64. */
size_t read_runs(int descriptor, const char *offsets, size_t count, size_t size, char *output, size_t pitch);

bool suits_direct_writes(const char *folder);

/* A failure is not reported: the writes are then only slower, or fail themselves. */
void preallocate(int descriptor, int64_t start, int64_t stop);

/* For bytes that only a device will read. */
void copy_past_cache(const char *input, char *output, size_t size);

#endif
