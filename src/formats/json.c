/* JSON files, through Jansson. */
#include "formats/json.h"

#include "base/file.h"
#include "base/text.h"
#include "formats/encoding.h"
#include "formats/utf8.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    size_t values, containers, depth;
} json_size;

/* Exact for valid JSON, except that an empty container counts as holding one value. */
static json_size measure(const char *text, size_t size, size_t most_values)
{
    json_size found = {1};
    size_t depth = 0;
    bool quoted = false;
    for (size_t at = 0; at < size && found.values <= most_values; at++) {
        const char c = text[at];
        at += quoted && c == '\\';
        quoted ^= c == '"';
        if (quoted) continue;
        const bool opens = c == '[' || c == '{';
        found.values += opens || c == ',';
        found.containers += opens;
        depth -= depth && (c == ']' || c == '}');
        depth += opens;
        if (depth > found.depth) found.depth = depth;
    }
    return found;
}

static moiety_status check_limits(json_size found, size_t size, const char *place,
                                  json_limits limits, moiety_error *err)
{
    if (size > limits.bytes)
        return REFUSE(err, "%s is larger than the limit of %zu bytes; is it the right file?", place,
                      limits.bytes);
    if (found.depth > MAX_JSON_DEPTH)
        return REFUSE(err, "%s nests deeper than the limit of %d levels; is it the right file?",
                      place, MAX_JSON_DEPTH);
    if (found.values > limits.values)
        return REFUSE(err, "%s has more values than the limit of %zu; is it the right file?", place,
                      limits.values);
    return MOIETY_OK;
}

moiety_status json_check_limits(const char *text, size_t size, const char *place,
                                json_limits limits, moiety_error *err)
{
    return check_limits(measure(text, size, limits.values), size, place, limits, err);
}

moiety_status json_check_size(const char *text, size_t size, const char *place, json_limits limits,
                              moiety_error *err)
{
    enum { VALUE_BYTES = 128, CONTAINER_BYTES = 128, COPIES = 3 }; /* that Jansson can take */
    const json_size found = measure(text, size, limits.values);
    const moiety_status status = check_limits(found, size, place, limits, err);
    if (status) return status;
    const size_t tree =
        found.values * VALUE_BYTES + found.containers * CONTAINER_BYTES + COPIES * size;
    return require_room(place, (double)tree, RIGHT_FILE_OR_MEMORY, err);
}

moiety_status json_parse_utf8(json_t **out, const byte_buffer *text, bool allows_zeros,
                              const char *place, json_limits limits, moiety_error *err)
{
    *out = NULL;
    moiety_status status = json_check_size(text->bytes, text->size, place, limits, err);
    if (status) return status;
    moiety_error why;
    status = json_load_text(out, text->bytes, text->size, allows_zeros, &why);
    if (status == MOIETY_NO_MEMORY) return FAIL_MEMORY(err);
    if (status)
        return REFUSE(err, "%s:%s; mend that line, or copy the file again", place, why.message);
    if (json_is_object(*out)) return MOIETY_OK;
    const char *what = json_is_array(*out) ? "a list" : "a single value";
    json_decref(*out);
    *out = NULL;
    return REFUSE(err, "%s holds %s; it must hold an object, {...}", place, what);
}

moiety_status json_parse_object(json_t **out, const char *bytes, size_t size, const char *place,
                                json_limits limits, moiety_error *err)
{
    *out = NULL;
    byte_buffer text = {0};
    moiety_status status = transcode_all(&text, bytes, size, place, err);
    if (!status) status = json_parse_utf8(out, &text, false, place, limits, err);
    buffer_free(&text);
    return status;
}

moiety_status json_read_object(json_t **out, const char *path, json_limits limits,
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

char *json_text_of(const json_t *value, size_t flags)
{
    const size_t size = json_dumpb(value, NULL, 0, flags);
    char *text = size ? calloc(size + 1, 1) : NULL;
    if (text && json_dumpb(value, text, size, flags) == size) return text;
    free(text);
    return NULL;
}

/* Seventeen digits always read back, but turn 1e-5 into 1.0000000000000001e-5. */
static char *dump_briefly(const json_t *value, size_t flags)
{
    char *text = json_text_of(value, flags | JSON_REAL_PRECISION(15));
    if (!text) return NULL;
    json_t *again;
    const moiety_status status = json_load_text(&again, text, strlen(text), true, NULL);
    const bool same = json_equal(again, value);
    json_decref(again);
    if (same) return text;
    free(text);
    return status == MOIETY_NO_MEMORY ? NULL : json_text_of(value, flags);
}

char *json_file_text(const json_t *value)
{
    char *body = dump_briefly(value, JSON_INDENT(2) | JSON_SORT_KEYS);
    char *text = body ? text_format("%s\n", body) : NULL;
    free(body);
    return text;
}

moiety_status json_write_file(const json_t *value, const char *path, moiety_error *err)
{
    char *text = json_file_text(value);
    if (!text) return FAIL_MEMORY(err);
    const moiety_status status = file_write_all(path, text, strlen(text), err);
    free(text);
    return status;
}

/* Ten digits can round the largest numbers up to one that does not read back. */
char *json_line(const json_t *value)
{
    char *text = json_text_of(value, (size_t)JSON_REAL_PRECISION(10));
    if (!text || !strstr(text, "1.797693135e308")) return text;
    free(text);
    return json_text_of(value, 0);
}

/* Stops the dump once the excerpt is full. */
static int add_to_excerpt(const char *piece, size_t size, void *excerpt)
{
    json_excerpt *out = excerpt;
    const size_t length = strlen(out->text), room = sizeof out->text - 1 - length;
    memcpy(out->text + length, piece, size < room ? size : room);
    return size > room ? -1 : 0;
}

json_excerpt json_quote(const json_t *value)
{
    if (!value) return (json_excerpt){"not set"};
    json_excerpt out = {{0}};
    bool cut = json_dump_callback(value, add_to_excerpt, &out,
                                  JSON_ENCODE_ANY | JSON_REAL_PRECISION(15)) != 0;
    char *text = cut ? NULL : dump_briefly(value, JSON_ENCODE_ANY);
    if (text) cut = snprintf(out.text, sizeof out.text, "%s", text) >= (int)sizeof out.text;
    if (cut) memcpy(out.text + sizeof out.text - 4, "...", 4);
    free(text);
    return out;
}

void json_put(json_t *object, const char *key, json_t *value, moiety_status *status,
              moiety_error *err)
{
    if (*status)
        json_decref(value);
    else if (json_object_set_new(object, key, value) != 0)
        *status = FAIL_MEMORY(err);
}

void json_append(json_t *array, json_t *value, moiety_status *status, moiety_error *err)
{
    if (*status)
        json_decref(value);
    else if (json_array_append_new(array, value) != 0)
        *status = FAIL_MEMORY(err);
}

json_t *json_shallow_copy(json_t *value)
{
    json_t *copy = json_copy(value);
    if (json_object_size(copy) == json_object_size(value) &&
        json_array_size(copy) == json_array_size(value))
        return copy;
    json_decref(copy);
    return NULL;
}

json_t *json_any_text(const char *text)
{
    byte_buffer clean = {0};
    utf8_add_lossy(&clean, text, strlen(text));
    json_t *value = clean.failed ? NULL : json_stringn(clean.size ? clean.bytes : "", clean.size);
    buffer_free(&clean);
    return value;
}

json_t *json_floats(const float *values, int64_t count)
{
    json_t *list = json_array();
    moiety_status status = MOIETY_OK;
    for (int64_t i = 0; i < count; i++) json_append(list, json_real(values[i]), &status, NULL);
    if (!status) return list;
    json_decref(list);
    return NULL;
}
