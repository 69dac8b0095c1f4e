/* A model's tokenizer as a set of files in memory, or the built-in tokenizer `bytes`, in which each
 * byte is its own token id. The code in src/tokenizer interprets the files. */
#pragma once

#include "base/text.h"

#define TOKENIZER_JSON "tokenizer.json"
#define TOKENIZER_CONFIG "tokenizer_config.json"
#define SPECIAL_TOKENS_MAP "special_tokens_map.json"
#define ADDED_TOKENS_JSON "added_tokens.json"
#define PROCESSOR_CONFIG "processor_config.json"
#define TEMPLATE_FOLDER "additional_chat_templates"

enum { BYTE_VOCAB_SIZE = 256, MAX_TOKENIZER_FILE_NAME = 160 };

struct json_object;

typedef enum {
    TOKENIZER_NONE,
    TOKENIZER_BYTES,
    TOKENIZER_FROM_FILES, /* The tokenizer's files define it. */
} tokenizer_kind;

typedef struct {
    char name[MAX_TOKENIZER_FILE_NAME + 1]; /* The path is relative to the folder. */
    char *bytes;
    size_t size;
} tokenizer_file;

/* The facts from a model's config.json that affect how AutoTokenizer loads the tokenizer in the
 * same folder. A zeroed struct stands for a folder without a config.json. */
typedef struct {
    char model_type[64], tokenizer_class[64];
    /* Whether the config is one for which transformers applies fix_mistral_regex: it is from before
     * transformers 5, and its model_type is a Mistral type or absent. */
    bool is_old_mistral;
    /* Whether transformers always uses the generic class for this Hub name. */
    bool forces_generic_class;
} tokenizer_context;

/* A zeroed struct has the kind TOKENIZER_NONE. The `bytes` tokenizer needs no files, and
 * TOKENIZER_NONE may still have chat template files. */
typedef struct {
    tokenizer_kind kind;
    int file_count;
    tokenizer_file *files;
    tokenizer_context context;
    bool is_named_bytes;       /* The user has asked for `bytes`, and so any file can be data. */
    const char *naming_option; /* `naming_option` is NULL unless tokenizer_require has set it. */
} tokenizer;

/* Reads all tokenizer and chat template files of a folder, which may have none. If `path` is a file
 * named tokenizer.json, its whole folder is read. Any other file is read on its own. */
moiety_status tokenizer_read(tokenizer *t, const char *path, moiety_error *err);

/* Reads the tokenizer that a user names: `bytes`, a path, or a model in the Hub cache. It is an
 * error if there is no tokenizer there. */
moiety_status tokenizer_read_named(tokenizer *t, const char *name, moiety_error *err);

/* Whether a path, relative to the model's folder, is a valid name for a tokenizer file. */
bool is_tokenizer_file(const char *name);

/* Whether it is one of those that configure a multimodal model's processor. */
bool is_processor_file(const char *name);

/* Call this for a pretrained model. If the model has no tokenizer and its vocabulary size is not
 * 256, encoder_open will fail and tell the user to name a tokenizer with `option`. */
static inline void tokenizer_require(tokenizer *t, int64_t vocab, const char *option)
{
    t->naming_option = t->kind == TOKENIZER_NONE && vocab != BYTE_VOCAB_SIZE ? option : NULL;
}

/* `config` is the parsed config.json of a model. */
tokenizer_context tokenizer_context_of(const struct json_object *config);

/* These two functions add a file, or replace the file of that name. They do not update
 * `t->kind`. */
moiety_status tokenizer_put_file(tokenizer *t, const char *name, const void *bytes, size_t size,
                                 moiety_error *err);
moiety_status tokenizer_put_json(tokenizer *t, const char *name, const struct json_object *value,
                                 moiety_error *err);

void tokenizer_remove_file(tokenizer *t, const char *name);

moiety_status tokenizer_copy(tokenizer *to, const tokenizer *from, moiety_error *err);

/* Adds the processor's files of `from`, which belong to its model and not to its vocabulary. */
moiety_status tokenizer_copy_processor(tokenizer *to, const tokenizer *from, moiety_error *err);

/* Returns the file of that name, or NULL. */
const tokenizer_file *tokenizer_find(const tokenizer *t, const char *name);

/* Parses a JSON file of a tokenizer. Tokens may contain U+0000, which becomes JSON_KEY_NUL in an
 * object key. Error messages name the file as `place`. */
moiety_status tokenizer_parse(struct json_object **out, const tokenizer_file *file,
                              const char *place, moiety_error *err);

/* The character that stands for a byte in a byte-level vocabulary, as in GPT-2's bytes_to_unicode.
 * Visible Latin-1 bytes map to themselves, and the other bytes to characters from U+0100 on. */
static inline int32_t byte_level_char(unsigned char byte)
{
    if (byte <= ' ') return 0x100 + byte;
    if (byte >= 0x7f && byte <= 0xa0) return 0x121 + byte - 0x7f;
    return byte == 0xad ? 0x143 : byte;
}

/* Writes the tokenizer's files into a folder. */
moiety_status tokenizer_write(const tokenizer *t, const char *folder, moiety_error *err);

/* Returns the value of data.tokenizer in trainer.json, as docs/checkpoint-format.md defines it. */
short_text tokenizer_fingerprint(const tokenizer *t);

void tokenizer_free(tokenizer *t);
