/* JSON files, through Jansson. */
#include "formats/json.h"

#include "base/file.h"
#include "base/text.h"
#include "formats/encoding.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

moiety_status json_parse_utf8(json_t **out, const byte_buffer *text, size_t flags,
                              const char *place, moiety_error *err)
{
    json_error_t problem;
    *out = json_loadb(text->bytes, text->size, flags | JSON_REJECT_DUPLICATES, &problem);
    if (json_is_object(*out)) return MOIETY_OK;
    if (*out) {
        json_decref(*out);
        *out = NULL;
        return REFUSE(err, "%s holds a list; it must hold an object, {...}", place);
    }
    if (json_error_code(&problem) == json_error_out_of_memory) return FAIL_MEMORY(err);
    return REFUSE(err, "%s:%d: not valid JSON: %s; mend that line, or copy the file again", place,
                  problem.line, problem.text);
}

moiety_status json_parse_object(json_t **out, const char *bytes, size_t size, const char *place,
                                moiety_error *err)
{
    *out = NULL;
    byte_buffer text = {0};
    moiety_status status = transcode_all(&text, bytes, size, place, err);
    if (!status) status = json_parse_utf8(out, &text, 0, place, err);
    buffer_free(&text);
    return status;
}

moiety_status json_read_object(json_t **out, const char *path, moiety_error *err)
{
    *out = NULL;
    char *bytes;
    size_t size;
    moiety_status status = file_read_all(path, MAX_JSON_BYTES, &bytes, &size, err);
    if (!status) status = json_parse_object(out, bytes, size, path, err);
    free(bytes);
    return status;
}

/* Seventeen digits always read back, but turn 1e-5 into 1.0000000000000001e-5. */
static char *dump_briefly(const json_t *value, size_t flags)
{
    char *text = json_dumps(value, flags | JSON_REAL_PRECISION(15));
    json_t *again = text ? json_loads(text, JSON_DECODE_ANY, NULL) : NULL;
    const bool same = again && json_equal(again, value);
    json_decref(again);
    if (same) return text;
    free(text);
    return json_dumps(value, flags);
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

char *json_line(const json_t *value)
{
    return json_dumps(value, (size_t)JSON_REAL_PRECISION(10));
}

json_excerpt json_quote(const json_t *value)
{
    json_excerpt out;
    char *text = value ? dump_briefly(value, JSON_ENCODE_ANY) : NULL;
    const int length = snprintf(out.text, sizeof out.text, "%s", text ? text : "not set");
    if (length >= (int)sizeof out.text) memcpy(out.text + sizeof out.text - 4, "...", 4);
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

json_t *json_floats(const float *values, int64_t count)
{
    json_t *list = json_array();
    moiety_status status = MOIETY_OK;
    for (int64_t i = 0; i < count; i++) json_append(list, json_real(values[i]), &status, NULL);
    if (!status) return list;
    json_decref(list);
    return NULL;
}
