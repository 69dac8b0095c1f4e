/* Reading a file from start to end, decompressed if its content is gzip or Zstandard. */
#pragma once

#include "base/buffer.h"
#include "base/file.h"

typedef enum { PACKING_NONE, PACKING_GZIP, PACKING_ZSTD } packing;

/* A zeroed struct is a closed file. */
typedef struct {
    input_file file;
    packing packing;
    int64_t offset;      /* bytes read from the file */
    int64_t unpacked;    /* bytes that decompressing them has given */
    bool ended;          /* All of the content has been returned. */
    void *stream;        /* zlib's z_stream or a ZSTD_DCtx */
    byte_buffer input;   /* compressed bytes that the library has yet to consume */
    bool between_frames; /* A gzip member or a Zstandard frame has just ended. */
} unpacker;

/* Close the unpacker even after a failure. */
moiety_status unpacker_open(unpacker *u, const char *path, moiety_error *err);

/* Appends `size` bytes to `out`, or fewer at the end. A truncated or corrupt file is bad input. */
moiety_status unpacker_read(unpacker *u, size_t size, byte_buffer *out, moiety_error *err);
void unpacker_close(unpacker *u);

/* The path without its .gz or .zst extension. */
file_path unpacked_name(const char *path);
