/* Reads one record of JSON Lines, which has `text`, or `prompt` and `completion`. */
#pragma once

#include "base/error.h"
#include "base/span.h"

typedef enum { LINE_BLANK, LINE_TEXT, LINE_PROMPT } line_kind;

typedef struct {
    line_kind kind;
    text_span text, prompt, completion;
} line_record;

/* Parses a line, given without its line end. The record's strings are written over the line, and
 * point into it. The caller prefixes a message with the file and the line number. */
moiety_status json_line_read(line_record *record, char *line, size_t size, moiety_error *err);

/* Refuses text that cannot start a record, so that the rest of a huge line need not be read. */
moiety_status json_line_check_start(const char *line, size_t size, moiety_error *err);
