/* Reading a file from start to end, unpacked if its content is gzip or Zstandard. */
#pragma once

#include "base/buffer.h"
#include "base/file.h"

typedef enum { PACKING_NONE, PACKING_GZIP, PACKING_ZSTD } packing;

/* All zero is a closed one. */
typedef struct {
    input_file file;
    packing packing;
    int64_t offset;     /* how much of the file has been read */
    bool ended;         /* all of it has been handed over */
    void *stream;       /* zlib's or zstd's */
    byte_buffer packed; /* read, and unpacked as far as `packed_used` */
    size_t packed_used;
    bool between_frames;
    int64_t unpacked; /* bytes so far */
    int window_bits;  /* of the largest that zstd may take */
} unpacker;

/* Close it even after a failure. */
moiety_status unpacker_open(unpacker *u, const char *path, moiety_error *err);

/* Adds `size` bytes to `out`, or fewer at the end. A file that stops early is bad input. */
moiety_status unpacker_read(unpacker *u, size_t size, byte_buffer *out, moiety_error *err);
void unpacker_close(unpacker *u);

/* A file's name without .gz or .zst. */
file_path unpacked_name(const char *path);
