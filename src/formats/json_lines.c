/* Parses the records of JSON Lines, and turns a JSON array into JSON Lines. */
#include "formats/json_lines.h"

#include "formats/utf8.h"

/* Files that were concatenated keep a byte order mark at the start of each part. */
static text_span without_bom(text_span line)
{
    const size_t bom = strlen(BYTE_ORDER_MARK);
    const bool has_bom = line.size >= bom && memcmp(line.bytes, BYTE_ORDER_MARK, bom) == 0;
    return has_bom ? (text_span){line.bytes + bom, line.size - bom} : line;
}

static bool is_space(char byte)
{
    return byte == ' ' || byte == '\t' || byte == '\r' || byte == '\n';
}

/* Returns the first byte that is not white space, or -1 for a blank line. */
static int first_byte(text_span line)
{
    for (size_t i = 0; i < line.size; i++) {
        if (!is_space(line.bytes[i])) return (unsigned char)line.bytes[i];
    }
    return -1;
}

moiety_status json_line_check_start(text_span line, moiety_error *err)
{
    const int first = first_byte(without_bom(line));
    if (first < 0 || first == '{') return MOIETY_OK;
    if (first == '[')
        return REFUSE(err, "this is a JSON array, but a record is an object; write a list of "
                           "messages as {\"messages\": [...]}");
    return REFUSE(
        err,
        "this line is not a JSON object; write one such as {\"text\": \"...\"} on "
        "each line. A file is plain text if it is named .txt and does not start with such lines");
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

moiety_status json_line_parse(json_object **record, text_span *line, const char *const *unique_keys,
                              moiety_error *err)
{
    /* The caller already limits a line to about 256 MiB. */
    const json_limits limits = {.bytes = 1 << 29,
                                .values = LONG_JSON.values,
                                .depth = 200,
                                .allows_nul = true,
                                .allows_lone_surrogates = true,
                                .unique_keys = unique_keys};
    *record = NULL;
    moiety_status status = json_line_check_start(*line, err);
    *line = without_bom(*line);
    if (status || first_byte(*line) < 0) return status;
    json_syntax_error syntax;
    status = json_parse(record, *line, "the record", limits, &syntax, err);
    return syntax.problem ? refuse_syntax(syntax, err) : status;
}

static moiety_status split_in_item(json_array_splitter *s, char byte, byte_buffer *lines,
                                   moiety_error *err)
{
    if (s->in_string && byte == '\n')
        return REFUSE(err, "not valid JSON: a string has a line break; write it as \\n, or close "
                           "the string");
    if (s->in_string) {
        s->in_string = s->is_escaped || byte != '"';
        s->is_escaped = !s->is_escaped && byte == '\\';
    } else {
        s->in_string = byte == '"';
        s->depth += (byte == '{' || byte == '[') - (byte == '}' || byte == ']');
    }
    buffer_add(lines, byte == '\n' ? " " : &byte, 1);
    s->in_item = s->depth > 1;
    if (!s->in_item) buffer_add(lines, "\n", 1);
    return MOIETY_OK;
}

/* The first byte is known to be the array's opening bracket. Arrays that were concatenated are read
 * one after the other. */
static moiety_status split_between_items(json_array_splitter *s, char byte, byte_buffer *lines,
                                         moiety_error *err)
{
    if (is_space(byte) || (s->depth && byte == ',')) return MOIETY_OK;
    if (byte == (s->depth ? ']' : '[')) {
        s->depth = !s->depth;
        return MOIETY_OK;
    }
    s->items++;
    if (s->depth && byte == '{') return split_in_item(s, byte, lines, err);
    if (!s->depth) return REFUSE(err, "text follows the end of the JSON array; remove it");
    return REFUSE(err, "this item of the JSON array is not an object; write one such as "
                       "{\"text\": \"...\"} or {\"messages\": [...]}");
}

moiety_status json_array_split(json_array_splitter *s, text_span chunk, bool is_last,
                               byte_buffer *lines, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (size_t i = 0; !status && i < chunk.size; i++)
        status = (s->in_item ? split_in_item : split_between_items)(s, chunk.bytes[i], lines, err);
    if (!status && is_last && s->depth)
        return REFUSE(err, "the file ends before its JSON array does, so it is truncated; copy it "
                           "again");
    return status ? status : buffer_status(lines, err);
}
