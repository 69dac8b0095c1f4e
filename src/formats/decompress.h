/* Reads a file sequentially, and decompresses it if its content is gzip or Zstandard. */
#pragma once

#include "base/buffer.h"
#include "base/file.h"

typedef enum { COMPRESSION_NONE, COMPRESSION_GZIP, COMPRESSION_ZSTD } compression_format;

/* A zeroed struct is a closed file. */
typedef struct {
    input_file file;
    compression_format format;
    int64_t offset;       /* bytes read from the file */
    int64_t decompressed; /* bytes that the decompressor has produced */
    bool ended;           /* All of the content has been returned. */
    void *stream;         /* zlib's z_stream or a ZSTD_DCtx */
    byte_buffer input;    /* compressed bytes that the library has yet to consume */
    bool between_frames;  /* A gzip member or a Zstandard frame has just ended. */
} decompressor;

/* Close the decompressor even after a failure. */
moiety_status decompressor_open(decompressor *d, const char *path, moiety_error *err);

/* Appends `size` bytes to `out`, or fewer at the end. A truncated or corrupt file is bad input. */
moiety_status decompressor_read(decompressor *d, size_t size, byte_buffer *out, moiety_error *err);
void decompressor_close(decompressor *d);

/* Returns the path without its .gz or .zst suffix. */
file_path without_compression_suffix(const char *path);
