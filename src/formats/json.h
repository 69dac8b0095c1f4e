/* Reading and writing JSON through json-c, and type-checked access to its values.
 *
 * json-c holds a JSON null as a NULL pointer, so use json_has to tell null from a missing key. Its
 * reference counts are not atomic, so a thread must copy a tree that another thread may be reading,
 * and never share its values. A failure to allocate a single value is not checked for. */
#pragma once

#include "base/error.h"
#include "base/span.h"

#include <json-c/json.h>

/* ---- Reading ---- */

typedef struct {
    size_t bytes, values;
    int depth;
    bool allows_nul;             /* U+0000; in a key it becomes JSON_KEY_NUL */
    bool allows_lone_surrogates; /* the backslash of such an escape becomes JSON_BAD_ESCAPE */
} json_limits;

/* The limits for a config, and for a file that lists tensors or tokens. */
#define SHORT_JSON ((json_limits){.bytes = 16 << 20, .values = 1 << 19, .depth = 64})
#define LONG_JSON ((json_limits){.bytes = 256 << 20, .values = 1 << 23, .depth = 64})

/* json-c's keys are C strings, so two noncharacters stand for U+0000 in them. */
#define JSON_KEY_NUL "\xef\xb7\x90\xef\xb7\xaf"
#define JSON_BAD_ESCAPE "\xff" /* a byte that UTF-8 never has */

typedef struct {
    const char *problem; /* NULL if the failure is not one of syntax */
    size_t line, column; /* from 1 */
    bool at_end;
} json_syntax_error;

/* Parses one value from UTF-8, including Python's NaN and Infinity. An integer that does not fit
 * int64 becomes a double. Of two equal keys, the last wins. `name` starts the message in `err`.
 * `syntax` may be NULL; it is for a caller that words its own message. */
moiety_status json_parse(json_object **out, text_span text, const char *name, json_limits limits,
                         json_syntax_error *syntax, moiety_error *err);

/* These read one object from a file or its bytes, which may start with a byte order mark. Release
 * `*out` with json_object_put. */
moiety_status json_read_object(json_object **out, const char *path, json_limits limits,
                               moiety_error *err);
moiety_status json_parse_object(json_object **out, const char *bytes, size_t size, const char *name,
                                json_limits limits, moiety_error *err);

/* ---- Writing ---- */

/* All zero gives one line as Python's json.dumps spaces it, with numbers that read back exactly. */
typedef struct {
    bool indented, compact, sorted_keys;
    int digits; /* significant digits of doubles; 0: as few as read back exactly */
} json_style;

/* These return text for the caller to free, or NULL if memory runs out. They only read `value`. */
char *json_format(const json_object *value, json_style style);
char *json_line(const json_object *value);      /* one line, with numbers of ten digits */
char *json_file_text(const json_object *value); /* indented, sorted, and with a final newline */

moiety_status json_write_file(const json_object *value, const char *path, moiety_error *err);

/* A value as JSON text, shortened to fit a message. A missing key is quoted as "not set". */
typedef struct {
    char text[96];
} json_excerpt;
json_excerpt json_quote(const json_object *value);
json_excerpt json_quote_key(const json_object *object, const char *key);

/* ---- Access ----
 *
 * json-c's getters convert between types, or assert. These accept NULL and values of any type, and
 * return 0, false or NULL for the wrong one. */

static inline bool json_has(const json_object *object, const char *key)
{
    return json_object_object_get_ex(object, key, NULL);
}

bool json_is_number(const json_object *value);
bool json_is_true(const json_object *value);
bool json_is_false(const json_object *value);
int64_t json_as_int(const json_object *value);
double json_as_double(const json_object *value); /* also of an integer */
const char *json_as_string(const json_object *value);
text_span json_span(const json_object *string); /* with its size, since it may hold U+0000 */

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

/* Literals, which take over their values: JSON_OBJECT({"a", x}, {"b", y}) and JSON_ARRAY(x, y). */
#define JSON_OBJECT(...) json_object_of((const json_member[]){__VA_ARGS__, {0}})
#define JSON_ARRAY(...)                                                                            \
    json_array_of((json_object *const[]){__VA_ARGS__},                                             \
                  sizeof((json_object *const[]){__VA_ARGS__}) / sizeof(json_object *))
json_object *json_object_of(const json_member *members); /* up to a NULL key */
json_object *json_array_of(json_object *const *items, size_t count);

json_object *json_float_array(const float *values, int64_t count);

/* A string in which bytes that are not UTF-8 have become U+FFFD. */
json_object *json_lossy_span(text_span text);
json_object *json_lossy_string(const char *text);

json_object *json_copy(const json_object *value); /* a deep copy */

/* These copy the members of `from` into an object: all of them, or those whose keys it lacks. */
void json_merge(json_object *into, const json_object *from);
void json_merge_missing(json_object *into, const json_object *from);

/* Removes a key, and returns whether it was there. */
bool json_remove(json_object *object, const char *key);
