/* Helpers for the subcommands whose library call reports progress in bytes and returns JSON. */
#pragma once

#include "command.h"
#include "progress.h"

/* A moiety_progress_callback that shows megabytes and throughput. `meter` is a progress_meter. */
void report_megabytes(void *meter, int64_t done, int64_t total);

/* The `note` callback of moiety_data_options, whose `user` is a progress_meter. */
void print_note(void *meter, const char *text);

/* Clears the progress bar, and parses and frees the JSON `text` that a library call returned with
 * `status`. If `json` is set, it also prints that text.
 *
 * On success, returns NO_EXIT, and the caller releases `*result`. Otherwise prints the error and
 * returns the exit status. */
int parse_result(json_object **result, moiety_status status, char *text, const moiety_error *err,
                 progress_meter *meter, bool json);

static inline const char *string_field(const json_object *object, const char *key)
{
    return json_as_string(json_object_object_get(object, key));
}

static inline long long integer_field(const json_object *object, const char *key)
{
    return json_as_int(json_object_object_get(object, key));
}

/* Prints a JSON array of strings, separated by commas. */
void print_string_list(const json_object *array);
