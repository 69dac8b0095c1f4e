/* Parses JSON with json-c, and reports a syntax error with its line and column.
 *
 * json_prepare first rewrites the text, so that json-c changes no value silently. After parsing,
 * a walk over the tree wraps the non-finite numbers, and notices whether json-c dropped a member
 * because its key was repeated. */
#include "formats/json.h"

#include "base/file.h"
#include "formats/encoding.h"
#include "formats/json_prepare.h"

#include <math.h>
#include <stdlib.h>

/* Returns a syntax error at byte `offset` of the input. Columns count characters. */
static json_syntax_error locate(const char *problem, text_span input, size_t offset)
{
    json_syntax_error found = {
        .problem = problem, .line = 1, .column = 1, .at_end = offset == input.size};
    for (size_t i = 0; i < offset; i++) {
        const char c = input.bytes[i];
        found.line += c == '\n';
        found.column = c == '\n' ? 1 : found.column + !utf8_continues(c);
    }
    return found;
}

static moiety_status check_limits(const json_prepared *p, const char *name, moiety_error *err)
{
    /* These constants estimate the bytes that json-c allocates, and the copies of the text that it
     * holds. */
    enum { VALUE_BYTES = 128, OBJECT_BYTES = 768, TEXT_COPIES = 2 };
    if (p->max_depth > p->limits.depth)
        return REFUSE(err, "%s nests deeper than the limit of %d levels; is it the right file?",
                      name, p->limits.depth);
    if (p->values > p->limits.values)
        return REFUSE(err, "%s has more values than the limit of %zu; is it the right file?", name,
                      p->limits.values);
    if (p->text.failed || p->edits.failed) return FAIL_MEMORY(err);
    const size_t tree_bytes =
        p->values * VALUE_BYTES + p->objects * OBJECT_BYTES + TEXT_COPIES * p->text.size;
    return require_room(name, (double)tree_bytes, RIGHT_FILE_OR_MEMORY, err);
}

/* If json_prepare found a problem, its text ends there. An earlier error of json-c comes first. */
static moiety_status run_tokener(json_object **out, const json_prepared *p,
                                 json_syntax_error *syntax, moiety_error *err)
{
    struct json_tokener *tokener = json_tokener_new_ex(p->limits.depth + 1);
    if (!tokener) return FAIL_MEMORY(err);
    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT);
    *out = json_tokener_parse_ex(tokener, p->text.bytes, (int)p->text.size);
    const enum json_tokener_error error = json_tokener_get_error(tokener);
    const size_t parsed = json_tokener_get_parse_end(tokener), length = p->text.size - 1;
    json_tokener_free(tokener);
    const bool reached_end = parsed >= length;
    if (!error && !p->problem && reached_end) return MOIETY_OK;
    /* When an allocation fails, json-c stops early without setting an error. */
    if (!error && !reached_end) return FAIL_MEMORY(err);
    *syntax = locate(reached_end && p->problem ? p->problem : json_tokener_error_desc(error),
                     p->input, json_input_offset(p, reached_end ? length : parsed));
    return MOIETY_BAD_INPUT;
}

typedef struct {
    size_t members; /* the number of members in all objects */
    int max_depth;  /* the deepest level of the objects that wrap non-finite numbers */
} tree_counts;

/* Wraps each non-finite number in `value`, whose parent is at level `depth`, and counts the members
 * of its objects. Returns a new object if `value` itself is to be replaced, or else NULL. */
static json_object *wrap_non_finite(json_object *value, int depth, tree_counts *counts)
{
    const char *key;
    json_object *child, *wrapped;
    JSON_FOREACH (value, key, child) {
        counts->members++;
        if ((wrapped = wrap_non_finite(child, depth + 1, counts)))
            json_object_object_add(value, key, wrapped);
    }
    for (size_t i = 0; i < json_item_count(value); i++) {
        if ((wrapped = wrap_non_finite(json_item(value, i), depth + 1, counts)))
            json_object_array_put_idx(value, i, wrapped);
    }
    const double number = json_as_double(value);
    if (isfinite(number)) return NULL;
    if (depth >= counts->max_depth) counts->max_depth = depth + 1;
    const char *word = isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity";
    return JSON_OBJECT({"__float__", json_object_new_string(word)});
}

static bool must_be_unique(json_limits limits, const char *key, size_t object_depth)
{
    for (const char *const *unique = limits.unique_keys; unique && *unique; unique++) {
        if (object_depth == 1 && strcmp(*unique, key) == 0) return true;
    }
    return !limits.unique_keys;
}

/* Returns the first key in valid JSON that repeats another and must be unique, or NULL. It
 * overwrites the colons of `text`. */
static const char *find_repeated_key(char *text, json_limits limits)
{
    json_object *key_sets = json_object_new_array(); /* one for each object that is open */
    const char *string = text, *repeated = NULL;
    for (char *at = text; *at && !repeated; at++) {
        const size_t depth = json_item_count(key_sets);
        if (*at == '{') json_object_array_add(key_sets, json_object_new_object());
        if (*at == '}') json_object_array_del_idx(key_sets, depth - 1, 1);
        if (*at == '"') {
            for (string = at++; *at != '"';) at += 1 + (*at == '\\');
        }
        if (*at != ':') continue;
        *at = '\0';
        json_object *parsed = json_tokener_parse(string), *keys = json_item(key_sets, depth - 1);
        const char *key = json_as_string(parsed);
        if (key && json_has(keys, key) && must_be_unique(limits, key, depth)) repeated = string;
        if (key) json_object_object_add(keys, key, NULL);
        json_object_put(parsed);
    }
    json_object_put(key_sets);
    return repeated;
}

static moiety_status finish_tree(json_object **root, json_prepared *p, const char *name,
                                 json_syntax_error *syntax, moiety_error *err)
{
    tree_counts counts = {0};
    json_object *wrapped = wrap_non_finite(*root, 0, &counts);
    if (wrapped) {
        json_object_put(*root);
        *root = wrapped;
    }
    p->max_depth = counts.max_depth;
    if (p->max_depth > p->limits.depth) return check_limits(p, name, err);
    const char *repeated =
        counts.members < p->members ? find_repeated_key(p->text.bytes, p->limits) : NULL;
    if (!repeated) return MOIETY_OK;
    *syntax = locate("this key is given twice", p->input,
                     json_input_offset(p, (size_t)(repeated - p->text.bytes)));
    return MOIETY_BAD_INPUT;
}

moiety_status json_parse(json_object **out, text_span text, const char *name, json_limits limits,
                         json_syntax_error *syntax, moiety_error *err)
{
    *out = NULL;
    json_syntax_error unused;
    if (!syntax) syntax = &unused;
    *syntax = (json_syntax_error){0};
    if (text.size > limits.bytes)
        return REFUSE(err, "%s is larger than the limit of %zu bytes; is it the right file?", name,
                      limits.bytes);
    json_prepared p;
    json_prepare(&p, text, limits);
    moiety_status status = check_limits(&p, name, err);
    if (!status) status = run_tokener(out, &p, syntax, err);
    if (!status) status = finish_tree(out, &p, name, syntax, err);
    json_prepared_free(&p);
    if (!status) return MOIETY_OK;
    json_object_put(*out);
    *out = NULL;
    if (!syntax->problem) return status;
    return REFUSE(err,
                  "%s:%zu: not valid JSON at column %zu: %s; fix that line, or copy the file again",
                  name, syntax->line, syntax->column, syntax->problem);
}

moiety_status json_parse_object(json_object **out, const char *bytes, size_t size, const char *name,
                                json_limits limits, moiety_error *err)
{
    *out = NULL;
    byte_buffer text = {0};
    moiety_status status = transcode_all(&text, bytes, size, name, err);
    if (!status)
        status = json_parse(out, (text_span){text.bytes, text.size}, name, limits, NULL, err);
    buffer_free(&text);
    if (status || json_object_is_type(*out, json_type_object)) return status;
    const char *what = json_object_is_type(*out, json_type_array) ? "a list" : "a single value";
    json_object_put(*out);
    *out = NULL;
    return REFUSE(err, "%s holds %s; it must hold an object, {...}", name, what);
}

moiety_status json_read_object(json_object **out, const char *path, json_limits limits,
                               moiety_error *err)
{
    *out = NULL;
    char *bytes;
    size_t size;
    moiety_status status = file_read_all(path, limits.bytes, &bytes, &size, err);
    if (!status) status = json_parse_object(out, bytes, size, path, limits, err);
    free(bytes);
    return status;
}
