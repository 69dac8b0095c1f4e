/* Helpers for the subcommands whose library call reports progress in bytes and returns JSON. */
#include "result.h"

#include <stdlib.h>

void report_megabytes(void *meter, int64_t done, int64_t total)
{
    enum { MEGABYTE = 1000000 };
    progress_meter *m = meter;
    m->total = total / MEGABYTE;
    if (done < MEGABYTE || progress_seconds(m) < 0.5) return;
    char details[32];
    snprintf(details, sizeof details, "%.0f MB/s", (double)done / MEGABYTE / progress_seconds(m));
    progress_update(m, done / MEGABYTE, details, false);
}

void print_note(void *meter, const char *text)
{
    progress_clear(meter);
    fprintf(stderr, "moiety: %s\n", text);
}

int parse_result(json_object **result, moiety_status status, char *text, const moiety_error *err,
                 progress_meter *meter, bool json)
{
    progress_clear(meter);
    if (status) return report_failure(status, err);
    if (json) puts(text);
    json_parse(result, (text_span){text, strlen(text)}, "the result", LONG_JSON, NULL, NULL);
    free(text);
    return *result ? NO_EXIT : report_no_memory();
}

void print_string_list(const json_object *array)
{
    for (size_t i = 0; i < json_item_count(array); i++)
        printf("%s%s", i ? ", " : "", json_as_string(json_item(array, i)));
}
