/* Reads the components of a tokenizer.json, such as normalizers and decoders.
 *
 * A component is an object with a `type`, which is looked up in a table of supported types. Unknown
 * types and options are rejected, because they could change the ids. */
#pragma once

#include "base/span.h"
#include "formats/json.h"
#include "tokenizer/pattern.h"

/* This hint ends the error message for every unsupported feature. */
#define USE_NPY_HINT                                                                               \
    "; tokenize the text with the tokenizers library, and give the ids in a .npy file"

/* A supported type of component. `options` lists its keys, as in "content:S left:b". The letter
 * gives the value's type: s for string, b for boolean, i for integer, n for number, a for array and
 * o for object. An uppercase letter marks a required key. */
typedef struct {
    const char *type, *options;
    /* `read` is NULL for a type that has no effect on the ids. */
    moiety_status (*read)(void *target, const json_object *component, moiety_error *err);
} component_type;

typedef struct {
    const char *name; /* `name` is the role's key in tokenizer.json, such as "normalizer". */
    const char *sequence_key;    /* A Sequence has its list under this key. */
    const component_type *types; /* The table ends with a zeroed entry. */
} component_role;

/* Reads one component, or each component of a Sequence. A NULL component is not an error. */
moiety_status component_read(const component_role *role, const json_object *component, void *target,
                             moiety_error *err);

/* Checks the keys of a component against `options`, which has the format of
 * component_type.options. */
moiety_status check_component_options(const json_object *component, const char *options,
                                      moiety_error *err);

/* Compiles the `pattern` option of a component. */
moiety_status component_compile_pattern(text_pattern **out, const json_object *component,
                                        moiety_error *err);

/* Sets `*out` to the index of a string option in the NULL-terminated `choices`, or to 0 if the
 * option is absent. */
moiety_status option_choice(int *out, const json_object *component, const char *key,
                            const char *const *choices, moiety_error *err);

/* Metaspace and ByteLevel have the same options as pre-tokenizers and as decoders. */
#define METASPACE_OPTIONS "replacement:S prepend_scheme:s add_prefix_space:b split:b str_rep:s"
#define BYTE_LEVEL_OPTIONS "add_prefix_space:b trim_offsets:b use_regex:b"
enum { PREPEND_ALWAYS, PREPEND_FIRST, PREPEND_NEVER };
moiety_status metaspace_prepend_scheme(int *out, const json_object *component, moiety_error *err);

static inline bool option_flag(const json_object *component, const char *key, bool default_value)
{
    const json_object *value = json_object_object_get(component, key);
    return json_object_is_type(value, json_type_boolean) ? json_is_true(value) : default_value;
}

/* Returns the content of a token, which is given as a string or as an object with a "content"
 * string. Returns NULL for any other value. */
static inline json_object *token_content(const json_object *token)
{
    json_object *content = json_object_is_type(token, json_type_object)
                               ? json_object_object_get(token, "content")
                               : (json_object *)token;
    return json_object_is_type(content, json_type_string) ? content : NULL;
}

static inline text_span option_text(const json_object *component, const char *key)
{
    return json_span(json_object_object_get(component, key));
}
