/* A model's tokenizer: `bytes`, in which each byte is its own id, or files that are carried along.
 */
#pragma once

#include "base/error.h"

enum { BYTE_IDS = 256, MAX_TOKENIZER_FILES = 8 };

typedef enum {
    TOKENIZER_NONE,
    TOKENIZER_BYTES,
    TOKENIZER_OTHER, /* one that this program cannot apply to text */
} tokenizer_kind;

/* All zero is none. A `bytes` one needs no files. */
typedef struct {
    tokenizer_kind kind;
    int file_count;
    struct {
        const char *name;
        char *bytes;
        size_t size;
    } files[MAX_TOKENIZER_FILES];
} tokenizer;

/* Reads a tokenizer.json, or all tokenizer files of a folder, which may have none. */
moiety_status tokenizer_read(tokenizer *t, const char *path, moiety_error *err);

/* Writes what AutoTokenizer needs into a folder. */
moiety_status tokenizer_write(const tokenizer *t, const char *folder, moiety_error *err);

void tokenizer_free(tokenizer *t);
