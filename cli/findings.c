/* Progress and results of the commands that read folders. */
#include "findings.h"

#include <stdlib.h>

void show_megabytes(void *meter, int64_t done, int64_t total)
{
    enum { MEGABYTE = 1000000 };
    progress_meter *m = meter;
    m->total = total / MEGABYTE;
    if (done < MEGABYTE || progress_seconds(m) < 0.5) return;
    char details[32];
    snprintf(details, sizeof details, "%.0f MB/s", (double)done / MEGABYTE / progress_seconds(m));
    progress_update(m, done / MEGABYTE, details, false);
}

static void *allocate_or_exit(size_t size)
{
    void *memory = malloc(size);
    if (!memory) exit(report_no_memory());
    return memory;
}

/* Jansson's parser does not survive every failed allocation. */
static json_t *parse(const char *text)
{
    json_malloc_t allocate;
    json_free_t release;
    json_get_alloc_funcs(&allocate, &release);
    json_set_alloc_funcs(allocate_or_exit, free);
    json_t *value = json_loads(text, 0, NULL);
    json_set_alloc_funcs(allocate, release);
    return value;
}

int take_findings(json_t **findings, moiety_status status, char *text, const moiety_error *err,
                  progress_meter *meter, bool json)
{
    progress_clear(meter);
    if (status) return report_failure(status, err);
    if (json) puts(text);
    *findings = parse(text);
    free(text);
    return *findings ? GO_ON : report_no_memory();
}

void print_words(const json_t *array)
{
    for (size_t i = 0; i < json_array_size(array); i++)
        printf("%s%s", i ? ", " : "", json_string_value(json_array_get(array, i)));
}
