/* Reads and writes JSON through json-c, and gives type-checked access to its values.
 *
 * json-c holds a JSON null as a NULL pointer, so use json_has to tell null from a missing key. Its
 * reference counts are not atomic, so a thread must copy a tree that another thread may be reading,
 * and never share its values. json-c's failure to allocate a single value is not checked. */
#pragma once

#include "base/error.h"
#include "base/span.h"

#include <json-c/json.h>

/* ---- Reading ---- */

/* The largest text that json_parse accepts, and the irregularities that it tolerates. */
typedef struct {
    size_t bytes, values;
    int depth;
    bool allows_nul;             /* Strings may hold U+0000. In a key it becomes JSON_KEY_NUL. */
    bool allows_lone_surrogates; /* The backslash of such an escape becomes JSON_BAD_ESCAPE. */

    /* If this is NULL, no object may repeat a key. Otherwise it is a NULL-terminated list of the
     * keys that the top-level object may not repeat, and the last of any other equal keys wins. */
    const char *const *unique_keys;
} json_limits;

/* SHORT_JSON is for a config, and LONG_JSON for a file that lists tensors or tokens. */
#define SHORT_JSON ((json_limits){.bytes = 16 << 20, .values = 1 << 19, .depth = 64})
#define LONG_JSON ((json_limits){.bytes = 256 << 20, .values = 1 << 23, .depth = 64})

/* json-c's keys are C strings, so two noncharacters stand for U+0000 in them. */
#define JSON_KEY_NUL "\xef\xb7\x90\xef\xb7\xaf"
#define JSON_BAD_ESCAPE "\xff" /* This byte never occurs in UTF-8. */

typedef struct {
    const char *problem; /* This is NULL if there was no syntax error. */
    size_t line, column; /* Both count from 1. */
    bool at_end;         /* The text ended before the value was complete. */
} json_syntax_error;

/* Parses one value from UTF-8 text. Release `*out` with json_object_put.
 *
 * An integer that does not fit int64 becomes a double. Python's NaN and infinities become what
 * transformers 5 writes for them, such as {"__float__": "NaN"}, so every parsed number is finite.
 * `name` starts the message in `err`. `syntax` is for a caller that writes its own message, and may
 * be NULL. */
moiety_status json_parse(json_object **out, text_span text, const char *name, json_limits limits,
                         json_syntax_error *syntax, moiety_error *err);

/* These read one object from a file or its bytes, which may start with a byte order mark. Release
 * `*out` with json_object_put. */
moiety_status json_read_object(json_object **out, const char *path, json_limits limits,
                               moiety_error *err);
moiety_status json_parse_object(json_object **out, const char *bytes, size_t size, const char *name,
                                json_limits limits, moiety_error *err);

/* ---- Writing ---- */

/* A zeroed style gives one line, spaced as by Python's json.dumps, with exact numbers. */
typedef struct {
    bool indented, compact, sorted_keys;
    int digits; /* significant digits of doubles; 0 means the fewest that read back exactly */
} json_style;

/* These return text for the caller to free, or NULL if memory runs out. They only read `value`.
 * Bytes of a string that are not UTF-8 are written as U+FFFD. */
char *json_format(const json_object *value, json_style style);
char *json_line(const json_object *value);      /* one line, with numbers of ten digits */
char *json_file_text(const json_object *value); /* indented, sorted, and with a final newline */

moiety_status json_write_file(const json_object *value, const char *path, moiety_error *err);

/* A value as JSON text, shortened to fit a message. A missing key gives the words "not set". */
typedef struct {
    char text[96];
} json_excerpt;
json_excerpt json_quote(const json_object *value);
json_excerpt json_quote_key(const json_object *object, const char *key);

/* ---- Access ----
 *
 * json-c's getters convert between types, or assert. These accept NULL and values of any type, and
 * return 0, false or NULL for a value of the wrong type. */

static inline bool json_has(const json_object *object, const char *key)
{
    return json_object_object_get_ex(object, key, NULL);
}

bool json_is_number(const json_object *value);
bool json_is_true(const json_object *value);
bool json_is_false(const json_object *value);
int64_t json_as_int(const json_object *value);
double json_as_double(const json_object *value); /* Integers are converted too. */
const char *json_as_string(const json_object *value);
text_span json_span(const json_object *string); /* Use it for a string that may hold U+0000. */

size_t json_item_count(const json_object *array);
json_object *json_item(const json_object *array, size_t index);
size_t json_key_count(const json_object *object);
struct lh_entry *json_first_entry(const json_object *object);

/* Sets the variables `key` and `value` to each member of an object, in order. */
#define JSON_FOREACH(object, key, value)                                                           \
    for (const struct lh_entry *key##_entry = json_first_entry(object);                            \
         key##_entry &&                                                                            \
         ((key) = lh_entry_k(key##_entry), (value) = lh_entry_v(key##_entry), (void)(value), key); \
         key##_entry = key##_entry->next)

/* ---- Building ---- */

typedef struct {
    const char *key;
    json_object *value;
} json_member;

/* JSON_OBJECT({"a", x}, {"b", y}) and JSON_ARRAY(x, y) take ownership of the values x and y. */
#define JSON_OBJECT(...) json_object_of((const json_member[]){__VA_ARGS__, {0}})
#define JSON_ARRAY(...)                                                                            \
    json_array_of((json_object *const[]){__VA_ARGS__},                                             \
                  sizeof((json_object *const[]){__VA_ARGS__}) / sizeof(json_object *))
json_object *json_object_of(const json_member *members); /* A NULL key ends the list. */
json_object *json_array_of(json_object *const *items, size_t count);

json_object *json_float_array(const float *values, int64_t count);

/* These make a string in which bytes that are not UTF-8 are replaced by U+FFFD. */
json_object *json_lossy_span(text_span text);
json_object *json_lossy_string(const char *text);

json_object *json_copy(const json_object *value); /* The copy is deep. */

/* These copy the members of `from` to `into`. json_merge_missing skips keys that `into` has. */
void json_merge(json_object *into, const json_object *from);
void json_merge_missing(json_object *into, const json_object *from);

/* Removes a key, and returns whether it was there. */
bool json_remove(json_object *object, const char *key);
