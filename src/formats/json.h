/* JSON files, through Jansson. */
#pragma once

#include "base/buffer.h"
#include "formats/json_load.h"

enum { MAX_JSON_DEPTH = 64 };

typedef struct {
    size_t bytes, values;
} json_limits;

/* For a config and its like, and for a file that lists tensors or tokens. */
#define SHORT_JSON ((json_limits){16 << 20, 1 << 19})
#define LONG_JSON ((json_limits){256 << 20, 1 << 23})

/* Reads a file that holds one object, or the bytes of one, in UTF-8 or UTF-16. Release `*out` with
 * json_decref. */
moiety_status json_read_object(json_t **out, const char *path, json_limits limits,
                               moiety_error *err);
moiety_status json_parse_object(json_t **out, const char *bytes, size_t size, const char *place,
                                json_limits limits, moiety_error *err);

/* The same for text that is already plain UTF-8, and whose strings may be allowed U+0000. */
moiety_status json_parse_utf8(json_t **out, const byte_buffer *text, bool allows_zeros,
                              const char *place, json_limits limits, moiety_error *err);

/* Refuses, without parsing it, a text that is past the limits or whose tree would not fit in
 * memory. Those three do so themselves. The second looks at the limits alone. */
moiety_status json_check_size(const char *text, size_t size, const char *place, json_limits limits,
                              moiety_error *err);
moiety_status json_check_limits(const char *text, size_t size, const char *place,
                                json_limits limits, moiety_error *err);

/* For the caller to free; NULL without memory, where json_dumps can give a text with a gap. */
char *json_text_of(const json_t *value, size_t flags);

/* With sorted keys, and numbers in few digits that read back exactly. The first makes the text, for
 * the caller to free (NULL without memory), and the second creates a file of it. */
char *json_file_text(const json_t *value);
moiety_status json_write_file(const json_t *value, const char *path, moiety_error *err);

/* One line, with numbers of ten digits, for the caller to free. NULL without memory. */
char *json_line(const json_t *value);

/* A value as it would be typed, shortened to fit a message. */
typedef struct {
    char text[96];
} json_excerpt;
json_excerpt json_quote(const json_t *value);

/* Sets a key, taking over `value`, which may be NULL after a failed allocation. Does nothing more
 * than release it once `*status` is a failure. */
void json_put(json_t *object, const char *key, json_t *value, moiety_status *status,
              moiety_error *err);

/* Likewise, to the end of an array. */
void json_append(json_t *array, json_t *value, moiety_status *status, moiety_error *err);

/* Of an object or a list. NULL without memory, where json_copy leaves values out. */
json_t *json_shallow_copy(json_t *value);

/* A string in which whatever is not UTF-8 has become U+FFFD. NULL without memory. */
json_t *json_any_text(const char *text);

json_t *json_floats(const float *values, int64_t count); /* NULL without memory */
