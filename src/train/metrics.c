/* metrics.jsonl. */
#include "train/metrics.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The length of the whole lines up to that of `step`, and of the file. */
static moiety_status length_up_to(const char *path, int64_t step, int64_t *length, int64_t *all,
                                  moiety_error *err)
{
    FILE *file = fopen(path, "re");
    if (!file) return FAIL_IO(err, "open", path);
    char *text = NULL;
    size_t capacity = 0;
    int64_t offset = 0;
    for (ssize_t size; (size = getline(&text, &capacity, file)) > 0 && text[size - 1] == '\n';) {
        json_t *line = json_loadb(text, (size_t)size, 0, NULL);
        const json_int_t logged = json_integer_value(json_object_get(line, "step"));
        json_decref(line);
        if (logged > step) break;
        offset += size;
        if (logged > 0) *length = offset;
    }
    const moiety_status status = ferror(file) ? FAIL_IO(err, "read", path) : MOIETY_OK;
    *all = fseeko(file, 0, SEEK_END) == 0 ? ftello(file) : offset;
    free(text);
    fclose(file);
    return status;
}

static moiety_status set_aside(const char *path, text_list *notes, moiety_error *err)
{
    const file_path aside = path_unused(path);
    const moiety_status status = path_move(path, aside.text, err);
    if (status) return status;
    return text_list_add(notes, err, "the log that was here belongs to no checkpoint; it is now %s",
                         aside.text);
}

moiety_status metrics_open(output_file *log, const char *folder, int64_t step, text_list *notes,
                           moiety_error *err)
{
    const file_path path = path_join(folder, "metrics.jsonl");
    int64_t length = 0, all = 0;
    moiety_status status = MOIETY_OK;
    if (path_exists(path.text)) status = length_up_to(path.text, step, &length, &all, err);
    if (!status && length == 0 && all > 0) status = set_aside(path.text, notes, err);
    return status ? status : output_continue(log, path.text, length, err);
}

moiety_status metrics_write(output_file *log, const json_t *line, moiety_error *err)
{
    char *text = json_line(line);
    if (!text) return FAIL_MEMORY(err);
    const size_t length = strlen(text);
    text[length] = '\n';
    const moiety_status status = output_write(log, text, length + 1, err);
    free(text);
    return status;
}

json_t *metrics_number(double value)
{
    return isfinite(value) ? json_real(value) : json_null();
}
