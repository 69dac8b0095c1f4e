/* Prints text from a model or a data file so that it cannot drive the terminal. */
#pragma once

#include "command.h"

/* Writes one text to stdout, in pieces that may end inside a UTF-8 character. */
typedef struct {
    bool escapes;        /* Control characters other than tabs and newlines are shown as escapes. */
    const char *newline; /* what is written for a newline when escaping */
    bool holds_lead;     /* The last byte was 0xc2, which may start a C1 control character. */
} text_printer;

/* Returns a printer that escapes only if stdout is a terminal. A file or a pipe gets exact text. */
text_printer printer_for_stdout(void);

void print_piece(text_printer *p, text_span text);
void print_end(text_printer *p);
