/* The parts of a tokenizer.json: objects with a `type`, read by a table of the types that are
 * known. Any other type or option is refused, since it could change the ids. */
#pragma once

#include "base/span.h"
#include "formats/json.h"
#include "tokenizer/pattern.h"

/* The mend for all that is not supported. */
#define USE_NPY "; tokenize the text with the tokenizers library, and give the ids in a .npy file"

/* `options` lists the keys, as in "content:S left:b": the letter stands for a string, a boolean, an
 * integer, a number, an array or an object, and is a capital if the key is required. */
typedef struct {
    const char *type, *options;
    moiety_status (*read)(void *into, const json_object *part, moiety_error *err); /* may be NULL */
} part_type;

typedef struct {
    const char *name;         /* its key in the file */
    const char *sequence_key; /* under which a Sequence has its list */
    const part_type *types;   /* end with a zero one */
} part_role;

/* Reads a part, or each of a Sequence. An absent or null one is no error. */
moiety_status part_read(const part_role *role, const json_object *part, void *into,
                        moiety_error *err);

moiety_status part_check_options(const json_object *part, const char *options, moiety_error *err);

/* Compiles a part's `pattern`. */
moiety_status part_pattern(text_pattern **out, const json_object *part, moiety_error *err);

/* The index of a string option among `choices`, which end with NULL; the first if it is absent. */
moiety_status part_choice(int *out, const json_object *part, const char *key,
                          const char *const *choices, moiety_error *err);

/* Of a Metaspace, as a pre-tokeniser and as a decoder. */
#define METASPACE_OPTIONS "replacement:S prepend_scheme:s add_prefix_space:b split:b str_rep:s"
#define BYTE_LEVEL_OPTIONS "add_prefix_space:b trim_offsets:b use_regex:b"
enum { PREPEND_ALWAYS, PREPEND_FIRST, PREPEND_NEVER };
moiety_status part_prepend_scheme(int *out, const json_object *part, moiety_error *err);

static inline bool part_flag(const json_object *part, const char *key, bool absent)
{
    const json_object *value = json_object_object_get(part, key);
    return json_object_is_type(value, json_type_boolean) ? json_is_true(value) : absent;
}

/* A token is a string, or an object with one under "content". NULL for anything else. */
static inline json_object *token_content(const json_object *token)
{
    json_object *content = json_object_is_type(token, json_type_object)
                               ? json_object_object_get(token, "content")
                               : (json_object *)token;
    return json_object_is_type(content, json_type_string) ? content : NULL;
}

static inline text_span part_text(const json_object *part, const char *key)
{
    return json_span(json_object_object_get(part, key));
}
