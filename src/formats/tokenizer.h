/* A model's tokenizer: `bytes`, in which each byte is its own id, or files that are carried along.
 */
#pragma once

#include "base/text.h"

#define TOKENIZER_JSON "tokenizer.json"
#define TOKENIZER_CONFIG "tokenizer_config.json"
#define SPECIAL_TOKENS_MAP "special_tokens_map.json"
#define ADDED_TOKENS_JSON "added_tokens.json"
#define TEMPLATE_FOLDER "additional_chat_templates"

enum { BYTE_IDS = 256, LONGEST_TOKENIZER_NAME = 160 };

struct json_object;

typedef enum {
    TOKENIZER_NONE,
    TOKENIZER_BYTES,
    TOKENIZER_OTHER, /* one that its files define */
} tokenizer_kind;

typedef struct {
    char name[LONGEST_TOKENIZER_NAME + 1]; /* its path from the tokenizer's folder */
    char *bytes;
    size_t size;
} tokenizer_file;

/* What AutoTokenizer takes from the config.json beside a tokenizer. All zero: there is none. */
typedef struct {
    char model_type[64], tokenizer_class[64];
    bool is_old_mistral; /* fix_mistral_regex has an effect only then */
    bool ignores_class;  /* transformers makes an exception of its name on the hub */
} tokenizer_context;

/* All zero is none. A `bytes` one needs no files, and one of no kind may still have templates. */
typedef struct {
    tokenizer_kind kind;
    int file_count;
    tokenizer_file *files;
    tokenizer_context context;
    const char *naming_option; /* see tokenizer_require */
} tokenizer;

/* Reads all tokenizer and template files of a folder, which may have none. The path of a file that
 * is called tokenizer.json stands for its folder, and any other file is read alone. */
moiety_status tokenizer_read(tokenizer *t, const char *path, moiety_error *err);

/* The one that a user names: `bytes`, a path, or a model in the hub's cache. Refuses none. */
moiety_status tokenizer_read_named(tokenizer *t, const char *name, moiety_error *err);

/* Whether a file of that name, from the folder, can be one of a tokenizer's. */
bool is_tokenizer_file(const char *name);

/* For a trained model. If it has no tokenizer, and other ids than the bytes, encoder_open will
 * refuse it and point to `option`, which is how the user names a tokenizer. */
static inline void tokenizer_require(tokenizer *t, int64_t vocab, const char *option)
{
    t->naming_option = t->kind == TOKENIZER_NONE && vocab != BYTE_IDS ? option : NULL;
}

/* `config` is what a config.json holds. */
tokenizer_context tokenizer_context_of(const struct json_object *config);

/* Each adds a file, or replaces the one of that name, and leaves the kind to the caller. */
moiety_status tokenizer_put(tokenizer *t, const char *name, const void *bytes, size_t size,
                            moiety_error *err);
moiety_status tokenizer_put_json(tokenizer *t, const char *name, const struct json_object *value,
                                 moiety_error *err);

moiety_status tokenizer_copy(tokenizer *to, const tokenizer *from, moiety_error *err);

const tokenizer_file *tokenizer_find(const tokenizer *t, const char *name); /* or NULL */

/* Parses one of its JSON files. A token may hold U+0000, which is JSON_KEY_NUL in a key. */
moiety_status tokenizer_parse(struct json_object **out, const tokenizer_file *file,
                              const char *place, moiety_error *err);

/* A byte-level vocabulary spells a visible Latin-1 byte as itself, and the others as the
 * characters from U+0100 on. */
static inline int32_t byte_spelling(unsigned char byte)
{
    if (byte <= ' ') return 0x100 + byte;
    if (byte >= 0x7f && byte <= 0xa0) return 0x121 + byte - 0x7f;
    return byte == 0xad ? 0x143 : byte;
}

/* Writes its files into a folder. */
moiety_status tokenizer_write(const tokenizer *t, const char *folder, moiety_error *err);

/* The setting data.tokenizer of trainer.json, as docs/checkpoint-format.md defines it. */
short_text tokenizer_fingerprint(const tokenizer *t);

void tokenizer_free(tokenizer *t);
