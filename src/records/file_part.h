/* Dividing a file of text or records into parts that can be encoded apart, with the same ids as the
 * whole file. */
#pragma once

#include "base/file.h"
#include "base/range.h"
#include "formats/data_format.h"
#include "records/record_encoder.h"

typedef struct {
    const char *path;
    data_format format;
    int index, count;    /* The whole file is part 0 of 1. */
    range bytes;         /* where a part of text or JSON Lines lies; otherwise the whole file */
    int continued_steps; /* of the chunk boundary at which a part of text starts */
    bool is_first, is_last;
    int64_t line; /* the line on which the part starts; it affects only messages */
} file_part;

/* Whether the format is divided by rows, and not by bytes. */
static inline bool format_is_columnar(data_format format)
{
    return format == FORMAT_PARQUET || format == FORMAT_ARROW;
}

/* Whether a file can have several parts. */
bool file_is_divisible(const input_file *file, data_format format);

/* Finds a part, and reads only near its ends. It takes the part to start on line 1. */
moiety_status file_part_find(file_part *part, const record_encoder *e, const input_file *file,
                             data_format format, int index, int count, moiety_error *err);

/* Reads the file up to the part, to set the line on which it starts. */
moiety_status file_part_count_lines(file_part *part, const input_file *file, moiety_error *err);

/* Returns the first chunk boundary in a text at or after the offset `from`, or a zeroed struct. It
 * uses the scratch memory of thread 0. */
chunk_boundary find_text_boundary(const text_encoder *e, text_span text, size_t from);
