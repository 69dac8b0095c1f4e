/* Parses the records of JSON Lines, and turns a JSON array into JSON Lines. */
#pragma once

#include "base/buffer.h"
#include "formats/json.h"

/* Parses a line, given without its line end. `*record` is NULL for a blank line; release it with
 * json_object_put. `*line` then excludes a byte order mark. The record may not repeat any of
 * `unique_keys`, a NULL-terminated list. The caller prefixes a message with the record's place. */
moiety_status json_line_parse(json_object **record, text_span *line, const char *const *unique_keys,
                              moiety_error *err);

/* Refuses text that cannot start a record, so that the rest of a huge line need not be read. */
moiety_status json_line_check_start(text_span line, moiety_error *err);

/* The state of splitting one array. A zeroed struct is at the start of the file. */
typedef struct {
    int64_t depth, items;
    bool in_string, is_escaped, in_item;
} json_array_splitter;

/* Appends the next chunk of a JSON array to `lines`, with each item on a line of its own. It finds
 * only where items end, and leaves their syntax to json_line_parse. After a failure, `items` is the
 * number of the item at fault. */
moiety_status json_array_split(json_array_splitter *s, text_span chunk, bool is_last,
                               byte_buffer *lines, moiety_error *err);
