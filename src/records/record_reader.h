/* Reads the records of a list of files, one at a time and on one thread. */
#pragma once

#include "records/part_reader.h"

/* Set the first two fields, and zero the others. Do not copy it. */
typedef struct {
    const text_list *paths;
    const column_map *columns;

    json_object *record; /* the current record, or NULL after the last */
    text_span json;      /* its text */

    size_t opened; /* how many of the files have been opened */
    file_part part;
    part_reader reader;
    int64_t line;
    byte_buffer pending; /* Its bytes from `consumed` on are in no record yet. */
    size_t consumed;
} record_reader;

/* Moves to the first or the next record. A file that does not hold records is an error. */
moiety_status record_reader_next(record_reader *r, moiety_error *err);
void record_reader_close(record_reader *r);

/* Prefixes a message with the current record's place. */
static inline void record_reader_blame(const record_reader *r, moiety_error *err)
{
    prefix_with_place(err, &r->part, r->line);
}
