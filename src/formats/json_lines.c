/* One line of JSON Lines. Values that are not wanted are checked and passed over, never converted.
 * So they may hold what Python writes and Jansson refuses: NaN, huge numbers, half characters. */
#include "formats/json_lines.h"

#include "formats/utf8.h"

#include <ctype.h>

enum { SHOWN_KEYS = 400 }; /* bytes of them, in a message */
enum { TEXT, PROMPT, COMPLETION, FIELDS };
static const char *const field_names[FIELDS] = {"text", "prompt", "completion"};

typedef struct {
    const char *at, *end;
    const char *expected;     /* what should have come at `at`, once something else did */
    text_span values[FIELDS]; /* as written */
    const char *repeated;
    byte_buffer *keys; /* if not NULL, lists the record's keys */
} scanner;

static bool fail(scanner *s, const char *expected)
{
    s->expected = expected;
    return false;
}

static void skip_spaces(scanner *s)
{
    while (s->at < s->end && (*s->at == ' ' || *s->at == '\t')) s->at++;
}

static bool take(scanner *s, const char *word)
{
    const size_t length = strlen(word);
    if ((size_t)(s->end - s->at) < length || memcmp(s->at, word, length) != 0) return false;
    s->at += length;
    return true;
}

static bool take_mark(scanner *s, const char *mark)
{
    skip_spaces(s);
    return take(s, mark);
}

static bool skip_digits(scanner *s)
{
    const char *start = s->at;
    while (s->at < s->end && *s->at >= '0' && *s->at <= '9') s->at++;
    return s->at > start;
}

static bool skip_number(scanner *s)
{
    take(s, "-");
    if (take(s, "Infinity")) return true;
    if (!skip_digits(s)) return fail(s, "a value");
    if (take(s, ".") && !skip_digits(s)) return fail(s, "a digit");
    if (!take(s, "e") && !take(s, "E")) return true;
    if (!take(s, "+")) take(s, "-");
    return skip_digits(s) || fail(s, "a digit");
}

static const char escapes[] = "\"\\/bfnrt", escaped[] = "\"\\/\b\f\n\r\t";

static bool skip_escape(scanner *s)
{
    if (s->at < s->end && *s->at && strchr(escapes, *s->at)) return ++s->at;
    if (!take(s, "u")) return fail(s, "an escape such as \\\\, \\n or \\u00e9");
    for (int i = 0; i < 4; i++, s->at++) {
        if (s->at == s->end || !isxdigit((unsigned char)*s->at))
            return fail(s, "four hexadecimal digits");
    }
    return true;
}

/* After its opening quote. */
static bool skip_string(scanner *s)
{
    for (;;) {
        const char *at = s->at;
        while (at < s->end && *at != '"' && *at != '\\' && (unsigned char)*at >= ' ') at++;
        s->at = at;
        if (take(s, "\"")) return true;
        if (at == s->end) return fail(s, "a closing quote");
        if (!take(s, "\\")) return fail(s, "an escape such as \\t for this control character");
        if (!skip_escape(s)) return false;
    }
}

static void note_member(scanner *s, text_span key, text_span value)
{
    if (s->keys && s->keys->size < SHOWN_KEYS)
        buffer_format(s->keys, "%s%.*s", s->keys->size ? ", " : "",
                      key.size < SHOWN_KEYS ? (int)key.size : SHOWN_KEYS, key.bytes);
    for (int field = 0; field < FIELDS; field++) {
        const char *name = field_names[field];
        if (key.size != strlen(name) + 2 || memcmp(key.bytes + 1, name, key.size - 2) != 0)
            continue;
        if (s->values[field].bytes) s->repeated = name;
        s->values[field] = value;
    }
}

static bool skip_value(scanner *s, int depth);

static bool skip_members(scanner *s, int depth)
{
    if (take_mark(s, "}")) return true;
    do {
        if (!take_mark(s, "\"")) return fail(s, "a key in double quotes");
        const char *name = s->at - 1;
        if (!skip_string(s)) return false;
        const text_span key = {name, (size_t)(s->at - name)};
        if (!take_mark(s, ":")) return fail(s, "a colon");
        skip_spaces(s);
        const char *value = s->at;
        if (!skip_value(s, depth + 1)) return false;
        if (depth == 0) note_member(s, key, (text_span){value, (size_t)(s->at - value)});
    } while (take_mark(s, ","));
    return take(s, "}") || fail(s, "a comma or }");
}

static bool skip_items(scanner *s, int depth)
{
    if (take_mark(s, "]")) return true;
    do {
        if (!skip_value(s, depth + 1)) return false;
    } while (take_mark(s, ","));
    return take(s, "]") || fail(s, "a comma or ]");
}

static bool skip_value(scanner *s, int depth)
{
    enum { DEEPEST = 200 };
    if (depth > DEEPEST) return fail(s, "less nesting than the limit of 200 levels");
    if (take_mark(s, "\"")) return skip_string(s);
    if (take(s, "{")) return skip_members(s, depth);
    if (take(s, "[")) return skip_items(s, depth);
    return take(s, "true") || take(s, "false") || take(s, "null") || take(s, "NaN") ||
           skip_number(s);
}

static int32_t read_unit(const char **at)
{
    int32_t unit = 0;
    for (int i = 0; i < 4; i++, ++*at) unit = unit << 4 | ((**at & 15) + (**at > '9' ? 9 : 0));
    return unit;
}

/* The string has been checked, and no escape is shorter than what it stands for. */
static moiety_status unescape(text_span *out, const scanner *s, int field, moiety_error *err)
{
    const char *at = s->values[field].bytes + 1, *end = at + s->values[field].size - 2;
    char *const start = (char *)at, *to = start;
    for (;;) {
        const char *escape = memchr(at, '\\', (size_t)(end - at));
        const size_t plain = (size_t)((escape ? escape : end) - at);
        memmove(to, at, plain);
        to += plain;
        if (!escape) break;
        at = escape + 2;
        const int32_t unit =
            escape[1] == 'u' ? read_unit(&at) : escaped[strchr(escapes, escape[1]) - escapes];
        int32_t code = is_surrogate(unit) ? -1 : unit;
        if (code < 0 && at[0] == '\\' && at[1] == 'u') {
            at += 2;
            code = surrogates_join(unit, read_unit(&at));
        }
        if (code < 0)
            return REFUSE(err, "\"%s\" holds \\u%04x, which is half a character; remove it",
                          field_names[field], (unsigned)unit);
        to += utf8_encode(code, to);
    }
    *out = (text_span){start, (size_t)(to - start)};
    return MOIETY_OK;
}

/* Files that were joined keep a byte order mark at each joint. */
static scanner start_line(const char *line, size_t size)
{
    scanner s = {line, line + size};
    take(&s, BYTE_ORDER_MARK);
    skip_spaces(&s);
    return s;
}

moiety_status json_line_check_start(const char *line, size_t size, moiety_error *err)
{
    const scanner s = start_line(line, size);
    if (s.at == s.end || *s.at == '{') return MOIETY_OK;
    if (*s.at == '[')
        return REFUSE(err, "this is a JSON array, but JSON Lines has one object on each line; "
                           "convert the file with jq -c '.[]'");
    return REFUSE(err, "this line is not a JSON object; write one such as {\"text\": \"...\"} on "
                       "each line, or name a file of plain text .txt");
}

static moiety_status refuse_syntax(const scanner *s, const char *line, moiety_error *err)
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

static bool is_string(const scanner *s, int field)
{
    return s->values[field].bytes && *s->values[field].bytes == '"';
}

static moiety_status refuse_keys(const char *line, size_t size, moiety_error *err)
{
    byte_buffer keys = {0};
    scanner s = start_line(line, size);
    s.keys = &keys;
    skip_value(&s, 0);
    error_set(err, "the record has %s%.*s", keys.size ? "the keys " : "no keys", SHOWN_KEYS,
              keys.size ? keys.bytes : "");
    buffer_free(&keys);
    for (int field = 0; field < FIELDS; field++) {
        if (s.values[field].bytes && !is_string(&s, field))
            error_append(err, ", and \"%s\" is not a string", field_names[field]);
    }
    error_append(err, "; give it a string under \"text\", or strings under \"prompt\" and "
                      "\"completion\"");
    return MOIETY_BAD_INPUT;
}

moiety_status json_line_read(line_record *record, char *line, size_t size, moiety_error *err)
{
    *record = (line_record){LINE_BLANK};
    scanner s = start_line(line, size);
    moiety_status status = json_line_check_start(line, size, err);
    if (status || s.at == s.end) return status;
    if (skip_value(&s, 0)) {
        skip_spaces(&s);
        if (s.at < s.end) fail(&s, "the end of the line");
    }
    if (s.expected) return refuse_syntax(&s, line, err);
    if (s.repeated) return REFUSE(err, "\"%s\" is given twice; keep one", s.repeated);

    if (is_string(&s, PROMPT) && is_string(&s, COMPLETION)) {
        record->kind = LINE_PROMPT;
        status = unescape(&record->prompt, &s, PROMPT, err);
        return status ? status : unescape(&record->completion, &s, COMPLETION, err);
    }
    if (!is_string(&s, TEXT)) return refuse_keys(line, size, err);
    record->kind = LINE_TEXT;
    return unescape(&record->text, &s, TEXT, err);
}
