/* A model's tokenizer: `bytes`, in which each byte is its own id, or files that are carried along.
 */
#pragma once

#include "base/text.h"

enum { BYTE_IDS = 256, MAX_TOKENIZER_FILES = 8 };

typedef enum {
    TOKENIZER_NONE,
    TOKENIZER_BYTES,
    TOKENIZER_OTHER, /* one that its files define */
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

/* Reads all tokenizer files of a folder, which may have none; or one file, and if that is called
 * tokenizer.json, those beside it that name its end token. */
moiety_status tokenizer_read(tokenizer *t, const char *path, moiety_error *err);

/* The one that a user names: `bytes`, a path, or a model in the hub's cache. Refuses none. */
moiety_status tokenizer_read_named(tokenizer *t, const char *name, moiety_error *err);

/* Adds a copy of one file, and leaves the kind to the caller. */
moiety_status tokenizer_add(tokenizer *t, const char *name, const void *bytes, size_t size,
                            moiety_error *err);
moiety_status tokenizer_copy(tokenizer *to, const tokenizer *from, moiety_error *err);

const tokenizer_file *tokenizer_find(const tokenizer *t, const char *name); /* or NULL */

/* A token may hold U+0000, and Jansson's keys may not. There, two noncharacters stand for it. */
#define ZERO_IN_KEY "\xef\xb7\x90\xef\xb7\xaf"
struct json_t;
moiety_status tokenizer_parse(struct json_t **out, const tokenizer_file *file, const char *place,
                              moiety_error *err);

/* A byte-level vocabulary spells a visible Latin-1 byte as itself, and the others as the
 * characters from U+0100 on. */
static inline int32_t byte_spelling(unsigned char byte)
{
    if (byte <= ' ') return 0x100 + byte;
    if (byte >= 0x7f && byte <= 0xa0) return 0x121 + byte - 0x7f;
    return byte == 0xad ? 0x143 : byte;
}

/* "none", "bytes", or a checksum of tokenizer.json or, without one, of all the files. */
short_text tokenizer_fingerprint(const tokenizer *t);

/* Writes what AutoTokenizer needs into a folder. */
moiety_status tokenizer_write(const tokenizer *t, const char *folder, moiety_error *err);

void tokenizer_free(tokenizer *t);
