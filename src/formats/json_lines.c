/* Reads one record of a JSON Lines file. */
#include "formats/json_lines.h"

#include "formats/json.h"
#include "formats/utf8.h"

enum { TEXT, PROMPT, COMPLETION, FIELDS };
static const char *const field_names[FIELDS + 1] = {"text", "prompt", "completion", NULL};

/* Files that were concatenated keep a byte order mark at the start of each part. */
static text_span without_bom(const char *line, size_t size)
{
    const size_t bom = strlen(BYTE_ORDER_MARK);
    const bool has_bom = size >= bom && memcmp(line, BYTE_ORDER_MARK, bom) == 0;
    return has_bom ? (text_span){line + bom, size - bom} : (text_span){line, size};
}

/* Returns the first byte that is not white space, or -1 for a blank line. */
static int first_byte(text_span line)
{
    for (size_t i = 0; i < line.size; i++) {
        if (!line.bytes[i] || !strchr(" \t\r\n", line.bytes[i]))
            return (unsigned char)line.bytes[i];
    }
    return -1;
}

moiety_status json_line_check_start(const char *line, size_t size, moiety_error *err)
{
    const int first = first_byte(without_bom(line, size));
    if (first < 0 || first == '{') return MOIETY_OK;
    if (first == '[')
        return REFUSE(err, "this is a JSON array, but JSON Lines has one object on each line; "
                           "convert the file with jq -c '.[]'");
    return REFUSE(err, "this line is not a JSON object; write one such as {\"text\": \"...\"} on "
                       "each line, or rename the file to .txt if it is plain text");
}

static moiety_status refuse_syntax(json_syntax_error syntax, moiety_error *err)
{
    if (syntax.at_end)
        return REFUSE(err,
                      "not valid JSON at the end of the line: %s; put each record on one "
                      "line, as jq -c does",
                      syntax.problem);
    return REFUSE(err, "not valid JSON at column %zu: %s; fix or remove that line", syntax.column,
                  syntax.problem);
}

static bool is_string(const json_object *fields, int field)
{
    return json_as_string(json_object_object_get(fields, field_names[field]));
}

static moiety_status refuse_keys(const json_object *fields, moiety_error *err)
{
    enum { SHOWN_KEYS = 16 };
    error_set(err, "the record has %s", json_key_count(fields) ? "the keys " : "no keys");
    int count = 0;
    const char *key;
    const json_object *value;
    JSON_FOREACH (fields, key, value) {
        if (count++ < SHOWN_KEYS) error_append(err, "%s\"%.40s\"", count > 1 ? ", " : "", key);
    }
    for (int field = 0; field < FIELDS; field++) {
        if (json_has(fields, field_names[field]) && !is_string(fields, field))
            error_append(err, ", and \"%s\" is not a string", field_names[field]);
    }
    error_append(err, "; give it a string under \"text\", or strings under \"prompt\" and "
                      "\"completion\"");
    return MOIETY_BAD_INPUT;
}

/* Copies a field's string to `to` in the line. It fits, since unescaping never lengthens text. */
static moiety_status copy_field(text_span *out, char *to, const json_object *fields, int field,
                                moiety_error *err)
{
    const text_span text = json_span(json_object_object_get(fields, field_names[field]));
    const char *bad = memchr(text.bytes, JSON_BAD_ESCAPE[0], text.size);
    if (bad)
        return REFUSE(err, "\"%s\" holds \\%.5s, which is half a character; remove it",
                      field_names[field], bad + 1);
    *out = (text_span){memcpy(to, text.bytes, text.size), text.size};
    return MOIETY_OK;
}

static moiety_status read_fields(line_record *record, char *line, const json_object *fields,
                                 moiety_error *err)
{
    if (is_string(fields, PROMPT) && is_string(fields, COMPLETION)) {
        record->kind = LINE_PROMPT;
        const moiety_status status = copy_field(&record->prompt, line, fields, PROMPT, err);
        if (status) return status;
        return copy_field(&record->completion, line + record->prompt.size, fields, COMPLETION, err);
    }
    if (!is_string(fields, TEXT)) return refuse_keys(fields, err);
    record->kind = LINE_TEXT;
    return copy_field(&record->text, line, fields, TEXT, err);
}

moiety_status json_line_read(line_record *record, char *line, size_t size, moiety_error *err)
{
    /* The caller already limits a line to about 256 MiB. */
    const json_limits limits = {.bytes = 1 << 29,
                                .values = LONG_JSON.values,
                                .depth = 200,
                                .allows_nul = true,
                                .allows_lone_surrogates = true,
                                .unique_keys = field_names};
    *record = (line_record){LINE_BLANK};
    const text_span text = without_bom(line, size);
    moiety_status status = json_line_check_start(line, size, err);
    if (status || first_byte(text) < 0) return status;
    json_object *fields;
    json_syntax_error syntax;
    status = json_parse(&fields, text, "the record", limits, &syntax, err);
    if (syntax.problem) return refuse_syntax(syntax, err);
    if (!status) status = read_fields(record, line, fields, err);
    json_object_put(fields);
    return status;
}
