/* One line of JSON Lines: a record with `text`, or with `prompt` and `completion`. */
#pragma once

#include "base/error.h"
#include "base/span.h"

typedef enum { LINE_BLANK, LINE_TEXT, LINE_PROMPT } line_kind;

typedef struct {
    line_kind kind;
    text_span text, prompt, completion;
} line_record;

/* Reads a line of valid UTF-8, without its end, and unescapes the record's strings where they lie.
 * The caller puts the place before a message. */
moiety_status json_line_read(line_record *record, char *line, size_t size, moiety_error *err);

/* Refuses what cannot be the start of a record, for a line that may be too long to wait for. */
moiety_status json_line_check_start(const char *line, size_t size, moiety_error *err);
