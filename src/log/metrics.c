/* Writes and reads metrics.jsonl, and truncates it when a run resumes. */
#include "log/metrics.h"

#include "base/buffer.h"
#include "base/integer.h"

#include <math.h>
#include <stdlib.h>

enum { CHUNK_BYTES = 1 << 20, MAX_LINE_BYTES = 256 << 20 };

moiety_status metrics_read(const input_file *log, line_callback *on_line, void *user,
                           moiety_error *err)
{
    byte_buffer text = {0};
    moiety_status status = MOIETY_OK;
    for (int64_t done = 0; !status && done < log->size;) {
        const size_t size = (size_t)min_i64(CHUNK_BYTES, log->size - done);
        if (text.size > MAX_LINE_BYTES)
            status = REFUSE(err, "%s has a line of more than %d MiB; is it a run's log?", log->path,
                            MAX_LINE_BYTES >> 20);
        if (!status && !buffer_reserve(&text, size)) status = FAIL_MEMORY(err);
        if (!status) status = input_read(log, done, text.bytes + text.size, size, err);
        if (status) break;
        const char *line = text.bytes, *from = line + text.size, *stop = from + size;
        done += (int64_t)size;
        text.size += size;
        for (const char *end; !status && (end = memchr(from, '\n', (size_t)(stop - from)));) {
            const text_span content = {line,
                                       (size_t)(end - line) - (end > line && end[-1] == '\r')};
            line = from = end + 1;
            status = on_line(user, content, done - (stop - line), err);
        }
        if (line > text.bytes) buffer_drop(&text, (size_t)(line - text.bytes));
    }
    /* A record's only closing brace is its last byte, so this line lacks only its line end. */
    if (!status && text.size && text.bytes[text.size - 1] == '}')
        status = on_line(user, (text_span){text.bytes, text.size}, log->size, err);
    buffer_free(&text);
    return status;
}

text_span metrics_last_record(text_span line)
{
    static const char start[] = "{\"step\":";
    for (const char *at;
         line.size && (at = memmem(line.bytes + 1, line.size - 1, start, strlen(start)));)
        line = (text_span){at, line.size - (size_t)(at - line.bytes)};
    return line;
}

/* Returns the brackets, digits, commas and spaces after LOADS_FIELD, up to the last closing
 * bracket. */
static text_span find_loads(text_span line)
{
    static const char key[] = "\"" LOADS_FIELD "\":";
    const char *found = memmem(line.bytes, line.size, key, strlen(key)),
               *end = line.bytes + line.size;
    if (!found) return (text_span){end, 0};
    const char *start = found + strlen(key), *at = start;
    while (at < end &&
           ((*at >= '0' && *at <= '9') || *at == ',' || *at == ' ' || *at == '[' || *at == ']'))
        at++;
    while (at > start && at[-1] != ']') at--;
    return (text_span){start, (size_t)(at - start)};
}

moiety_status metrics_parse(json_object **fields, text_span *loads, text_span line)
{
    *fields = NULL;
    *loads = find_loads(line);
    const size_t before = (size_t)(loads->bytes - line.bytes), after = before + loads->size;
    byte_buffer rest = {0};
    buffer_reserve(&rest, line.size - loads->size);
    buffer_add(&rest, line.bytes, before);
    if (loads->size) buffer_add(&rest, "null", strlen("null"));
    buffer_add(&rest, line.bytes + after, line.size - after);
    json_limits limits = SHORT_JSON;
    limits.allows_nul = limits.allows_lone_surrogates = true;
    limits.unique_keys = (const char *const[]){NULL};
    const moiety_status status = rest.failed
                                     ? MOIETY_NO_MEMORY
                                     : json_parse(fields, (text_span){rest.bytes, rest.size},
                                                  METRICS_NAME, limits, NULL, NULL);
    buffer_free(&rest);
    return status;
}

double metrics_value(const json_object *fields, const char *name)
{
    const json_object *value = json_object_object_get(fields, name);
    if (json_is_true(value)) return 1;
    return json_is_number(value) ? json_as_double(value) : NAN;
}

/* How well a line matches the last line written before the checkpoint, from worst to best. */
typedef enum { NO_MATCH, EARLIER_STEP, SAME_STEP, SAME_STEP_IN_SEQUENCE } checkpoint_match;

/* The log is kept up to the last of the lines that match best. So an earlier bad line causes no
 * loss of good lines, and a later bad line does not preserve steps that will be written again. */
typedef struct {
    double checkpoint_step, previous_step;
    checkpoint_match best;
    int64_t length; /* the number of bytes to keep */
} resume_point;

static moiety_status update_resume_point(void *user, text_span line, int64_t next,
                                         moiety_error *err)
{
    resume_point *kept = user;
    json_object *fields;
    if (metrics_parse(&fields, &(text_span){0}, metrics_last_record(line)) == MOIETY_NO_MEMORY)
        return FAIL_MEMORY(err);
    const double step = metrics_value(fields, "step");
    json_object_put(fields);
    checkpoint_match match = step > 0 && step <= kept->checkpoint_step ? EARLIER_STEP : NO_MATCH;
    if (match && step == kept->checkpoint_step)
        match = step == kept->previous_step + 1 ? SAME_STEP_IN_SEQUENCE : SAME_STEP;
    if (match && match >= kept->best) {
        kept->best = match;
        kept->length = next;
    }
    kept->previous_step = step > 0 ? step : kept->previous_step + 1;
    return MOIETY_OK;
}

static moiety_status move_aside(const char *path, text_list *notes, moiety_error *err)
{
    const file_path aside = path_unused(path);
    const moiety_status status = path_move(path, aside.text, err);
    if (status) return status;
    return text_list_add(
        notes, err, "the existing log belongs to no checkpoint; it was renamed to %s", aside.text);
}

moiety_status metrics_open(output_file *log, const char *folder, int64_t step, text_list *notes,
                           moiety_error *err)
{
    const file_path path = path_join(folder, METRICS_NAME);
    input_file old = {0};
    resume_point kept = {.checkpoint_step = (double)step};
    moiety_status status = path_exists(path.text) ? input_open(&old, path.text, err) : MOIETY_OK;
    if (!status) status = metrics_read(&old, update_resume_point, &kept, err);
    if (!status && kept.length == 0 && old.size > 0) status = move_aside(path.text, notes, err);
    char last = '\n';
    if (!status && kept.length) status = input_read(&old, kept.length - 1, &last, 1, err);
    input_close(&old);
    if (!status) status = output_continue(log, path.text, kept.length, err);
    return status || last == '\n' ? status : output_write(log, "\n", 1, err);
}

moiety_status metrics_write(output_file *log, const json_object *line, moiety_error *err)
{
    char *text = json_line(line);
    if (!text) return FAIL_MEMORY(err);
    const size_t length = strlen(text);
    text[length] = '\n';
    const moiety_status status = output_write(log, text, length + 1, err);
    free(text);
    return status;
}

json_object *metrics_number(double value)
{
    return isfinite(value) ? json_object_new_double(value) : NULL;
}
