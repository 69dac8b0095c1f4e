/* JSON files, through Jansson. */
#include "formats/json.h"

#include "base/file.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_JSON_BYTES = 256 << 20 };

moiety_status json_read_object(json_t **out, const char *path, moiety_error *err)
{
    *out = NULL;
    char *bytes;
    size_t size;
    moiety_status status = file_read_all(path, MAX_JSON_BYTES, &bytes, &size, err);
    if (status) return status;
    const size_t mark = strncmp(bytes, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    json_error_t problem;
    json_t *value = json_loadb(bytes + mark, size - mark, JSON_REJECT_DUPLICATES, &problem);
    if (!value && (strncmp(bytes, "\xff\xfe", 2) == 0 || strncmp(bytes, "\xfe\xff", 2) == 0))
        status = REFUSE(err, "%s is in UTF-16; save it as UTF-8", path);
    else if (!value)
        status = REFUSE(err, "%s:%d: not valid JSON: %s; mend that line, or copy the file again",
                        path, problem.line, problem.text);
    else if (!json_is_object(value))
        status = REFUSE(err, "%s holds a list; it must hold an object, {...}", path);
    free(bytes);
    if (status)
        json_decref(value);
    else
        *out = value;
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

moiety_status json_write_file(const json_t *value, const char *path, moiety_error *err)
{
    char *text = dump_briefly(value, JSON_INDENT(2) | JSON_SORT_KEYS);
    if (!text) return FAIL_MEMORY(err);
    const size_t length = strlen(text);
    text[length] = '\n';
    const moiety_status status = file_write_all(path, text, length + 1, err);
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
