/* What inspect, diff and convert share: progress in bytes, and the JSON that the library gives. */
#pragma once

#include "command.h"
#include "progress.h"

/* A moiety_progress_callback over a progress_meter. */
void show_megabytes(void *meter, int64_t done, int64_t total);

/* Ends the progress and frees `text`. Returns GO_ON with `*findings` to release, having printed
 * them if `json` is set; or else the exit status of a failure that it has reported. */
int take_findings(json_object **findings, moiety_status status, char *text, const moiety_error *err,
                  progress_meter *meter, bool json);

static inline const char *text_at(const json_object *object, const char *key)
{
    return json_as_string(json_object_object_get(object, key));
}

static inline long long count_at(const json_object *object, const char *key)
{
    return json_as_int(json_object_object_get(object, key));
}

/* Prints strings with commas between them. */
void print_words(const json_object *array);
