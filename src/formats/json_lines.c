/* One line of JSON Lines. */
#include "formats/json_lines.h"

#include "formats/json_scan.h"
#include "formats/utf8.h"

enum { SHOWN_KEYS = 400 }; /* bytes of them, in a message */
enum { TEXT, PROMPT, COMPLETION, FIELDS };
static const char *const field_names[FIELDS] = {"text", "prompt", "completion"};

typedef struct {
    text_span values[FIELDS]; /* as written */
    const char *repeated;
    byte_buffer *keys; /* if not NULL, lists the record's keys */
} members;

static bool note_member(void *user, json_scanner *s, text_span key)
{
    members *m = user;
    const char *value = s->at;
    if (!scan_value(s)) return false;
    if (m->keys && m->keys->size < SHOWN_KEYS)
        buffer_format(m->keys, "%s\"%.*s\"", m->keys->size ? ", " : "",
                      key.size < SHOWN_KEYS ? (int)key.size : SHOWN_KEYS, key.bytes);
    for (int field = 0; field < FIELDS; field++) {
        if (!span_is(key, field_names[field])) continue;
        if (m->values[field].bytes) m->repeated = field_names[field];
        m->values[field] = (text_span){value, (size_t)(s->at - value)};
    }
    return true;
}

static moiety_status unescape(text_span *out, const members *m, int field, moiety_error *err)
{
    const text_span written = {m->values[field].bytes + 1, m->values[field].size - 2};
    out->bytes = written.bytes;
    const int32_t half = unescape_json((char *)written.bytes, &out->size, written);
    if (!half) return MOIETY_OK;
    return REFUSE(err, "\"%s\" holds \\u%04x, which is half a character; remove it",
                  field_names[field], (unsigned)half);
}

/* Files that were joined keep a byte order mark at each joint. */
static json_scanner start_line(const char *line, size_t size)
{
    json_scanner s = {line, line + size};
    scan_word(&s, BYTE_ORDER_MARK);
    scan_spaces(&s);
    return s;
}

moiety_status json_line_check_start(const char *line, size_t size, moiety_error *err)
{
    const json_scanner s = start_line(line, size);
    if (s.at == s.end || *s.at == '{') return MOIETY_OK;
    if (*s.at == '[')
        return REFUSE(err, "this is a JSON array, but JSON Lines has one object on each line; "
                           "convert the file with jq -c '.[]'");
    return REFUSE(err, "this line is not a JSON object; write one such as {\"text\": \"...\"} on "
                       "each line, or name a file of plain text .txt");
}

static moiety_status refuse_syntax(const json_scanner *s, const char *line, moiety_error *err)
{
    if (s->at == s->end)
        return REFUSE(err,
                      "not valid JSON: the line ends where %s should come; put each record whole "
                      "on one line, as jq -c does",
                      s->expected);
    size_t column = 1;
    for (; line < s->at; line++) column += !utf8_continues(*line);
    return REFUSE(err, "not valid JSON: expected %s at column %zu; mend or remove that line",
                  s->expected, column);
}

static bool is_string(const members *m, int field)
{
    return m->values[field].bytes && *m->values[field].bytes == '"';
}

static moiety_status refuse_keys(const char *line, size_t size, moiety_error *err)
{
    byte_buffer keys = {0};
    json_scanner s = start_line(line, size);
    members m = {.keys = &keys};
    scan_line(&s, note_member, &m);
    error_set(err, "the record has %s%.*s", keys.size ? "the keys " : "no keys", SHOWN_KEYS,
              keys.size ? keys.bytes : "");
    buffer_free(&keys);
    for (int field = 0; field < FIELDS; field++) {
        if (m.values[field].bytes && !is_string(&m, field))
            error_append(err, ", and \"%s\" is not a string", field_names[field]);
    }
    error_append(err, "; give it a string under \"text\", or strings under \"prompt\" and "
                      "\"completion\"");
    return MOIETY_BAD_INPUT;
}

moiety_status json_line_read(line_record *record, char *line, size_t size, moiety_error *err)
{
    *record = (line_record){LINE_BLANK};
    json_scanner s = start_line(line, size);
    moiety_status status = json_line_check_start(line, size, err);
    if (status || s.at == s.end) return status;
    members m = {0};
    if (!scan_line(&s, note_member, &m)) return refuse_syntax(&s, line, err);
    if (m.repeated) return REFUSE(err, "\"%s\" is given twice; keep one", m.repeated);

    if (is_string(&m, PROMPT) && is_string(&m, COMPLETION)) {
        record->kind = LINE_PROMPT;
        status = unescape(&record->prompt, &m, PROMPT, err);
        return status ? status : unescape(&record->completion, &m, COMPLETION, err);
    }
    if (!is_string(&m, TEXT)) return refuse_keys(line, size, err);
    record->kind = LINE_TEXT;
    return unescape(&record->text, &m, TEXT, err);
}
