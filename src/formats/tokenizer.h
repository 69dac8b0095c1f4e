/* A model's tokenizer: `bytes`, in which each byte is its own id, or files that are carried along.
 */
#pragma once

#include "base/text.h"

enum { BYTE_IDS = 256, MAX_TOKENIZER_FILES = 8 };

typedef enum {
    TOKENIZER_NONE,
    TOKENIZER_BYTES,
    TOKENIZER_OTHER, /* one that this program cannot apply to text */
} tokenizer_kind;

typedef struct {
    const char *name;
    char *bytes;
    size_t size;
} tokenizer_file;

/* All zero is none. A `bytes` one needs no files. */
typedef struct {
    tokenizer_kind kind;
    int file_count;
    tokenizer_file files[MAX_TOKENIZER_FILES];
} tokenizer;

/* Reads a tokenizer.json, or all tokenizer files of a folder, which may have none. */
moiety_status tokenizer_read(tokenizer *t, const char *path, moiety_error *err);

/* Adds a copy of one file, and leaves the kind to the caller. */
moiety_status tokenizer_add(tokenizer *t, const char *name, const void *bytes, size_t size,
                            moiety_error *err);
moiety_status tokenizer_copy(tokenizer *to, const tokenizer *from, moiety_error *err);

/* "none", "bytes", or a checksum of tokenizer.json or, without one, of all the files. */
short_text tokenizer_fingerprint(const tokenizer *t);

/* Writes what AutoTokenizer needs into a folder. */
moiety_status tokenizer_write(const tokenizer *t, const char *folder, moiety_error *err);

void tokenizer_free(tokenizer *t);
