/* Deciding how a data file is read, from its name and its first bytes. */
#pragma once

#include "base/error.h"

typedef enum {
    FORMAT_TEXT,
    FORMAT_JSON_LINES,
    FORMAT_JSON_ARRAY,
    FORMAT_CSV,
    FORMAT_TSV,
    FORMAT_PARQUET,
    FORMAT_ARROW,
    FORMAT_TOKEN_IDS,
} data_format;

/* Finds the format that a file's extension gives, before any .gz or .zst. Returns false, with
 * FORMAT_TEXT, if the extension is not that of a data file. */
bool data_format_named(data_format *format, const char *path);

/* Finds a file's format, and refuses a file that is not data, such as a PDF or a Git LFS pointer.
 * With `allows_binary`, a file whose name gives no other format is FORMAT_TEXT whatever its bytes.
 * JSON Lines and JSON arrays are recognized under any such name. It reads only a few kilobytes. */
moiety_status data_format_of(data_format *format, const char *path, bool allows_binary,
                             moiety_error *err);
