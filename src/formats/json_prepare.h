/* Prepares a JSON text for json-c: measures it, and rewrites what json-c would silently change. */
#pragma once

#include "base/buffer.h"
#include "formats/json.h"

typedef struct {
    text_span input;
    json_limits limits;
    byte_buffer text;    /* the text for json-c; its size includes a terminating NUL */
    byte_buffer edits;   /* where `text` differs from `input`, for json_input_offset */
    const char *problem; /* a syntax error at which `text` was cut off, or NULL */

    /* Counting stops once a limit is exceeded. An empty array or object counts as two values. */
    size_t values, objects, members;
    int max_depth;
} json_prepared;

/* `p` borrows `input`. If memory runs out, `text.failed` or `edits.failed` is set. */
void json_prepare(json_prepared *p, text_span input, json_limits limits);
void json_prepared_free(json_prepared *p);

/* Converts an offset in the prepared text to the offset of the same byte in the input. */
size_t json_input_offset(const json_prepared *p, size_t offset);
