/* metrics.jsonl. */
#include "log/metrics.h"

#include "base/integer.h"

#include <math.h>
#include <stdlib.h>

enum { PIECE = 1 << 20, LONGEST_LINE = 256 << 20 };

moiety_status metrics_read(const input_file *log, line_receiver *receive, void *user,
                           moiety_error *err)
{
    byte_buffer text = {0};
    moiety_status status = MOIETY_OK;
    for (int64_t done = 0; !status && done < log->size;) {
        const size_t size = (size_t)min_i64(PIECE, log->size - done);
        if (text.size > LONGEST_LINE)
            status = REFUSE(err, "%s has a line of more than %d MiB; is it a run's log?", log->path,
                            LONGEST_LINE >> 20);
        if (!status && !buffer_reserve(&text, size)) status = FAIL_MEMORY(err);
        if (!status) status = input_read(log, done, text.bytes + text.size, size, err);
        if (status) break;
        const char *line = text.bytes, *from = line + text.size, *stop = from + size;
        done += (int64_t)size;
        text.size += size;
        for (const char *end; !status && (end = memchr(from, '\n', (size_t)(stop - from)));) {
            const json_scanner whole = {line, end - (end > line && end[-1] == '\r')};
            line = from = end + 1;
            status = receive(user, whole, done - (stop - line), err);
        }
        if (line > text.bytes) buffer_drop(&text, (size_t)(line - text.bytes));
    }
    /* Our lines have no brace before their end, so this one lacks only its line end. */
    if (!status && text.size && text.bytes[text.size - 1] == '}')
        status = receive(user, (json_scanner){text.bytes, text.bytes + text.size}, log->size, err);
    buffer_free(&text);
    return status;
}

json_scanner metrics_last_record(json_scanner line)
{
    static const char start[] = "{\"step\":";
    for (const char *at = line.at; at && at < line.end;) {
        at = memmem(at + 1, (size_t)(line.end - at - 1), start, strlen(start));
        if (at) line.at = at;
    }
    return line;
}

/* How surely a line is the one that was written last before the checkpoint. */
typedef enum { NO_MATCH, EARLIER_STEP, SAME_STEP, SAME_STEP_IN_SEQUENCE } checkpoint_match;

/* The log is kept up to the last of the lines that match best. So a bad line before that one costs
 * no good line, and one after it does not keep steps that are about to be written again. */
typedef struct {
    double last_step, previous_step;
    checkpoint_match best;
    int64_t length;
} kept_lines;

/* The rest of the line is of no interest. */
static bool find_step(void *step, json_scanner *s, text_span key)
{
    if (!span_is(key, "step")) return scan_value(s);
    scan_number(s, step);
    return false;
}

static moiety_status keep_line(void *user, json_scanner line, int64_t next, moiety_error *err)
{
    (void)err;
    kept_lines *kept = user;
    double step = 0;
    line = metrics_last_record(line);
    scan_line(&line, find_step, &step);
    checkpoint_match match = step > 0 && step <= kept->last_step ? EARLIER_STEP : NO_MATCH;
    if (match && step == kept->last_step)
        match = step == kept->previous_step + 1 ? SAME_STEP_IN_SEQUENCE : SAME_STEP;
    if (match && match >= kept->best) {
        kept->best = match;
        kept->length = next;
    }
    kept->previous_step = step > 0 ? step : kept->previous_step + 1;
    return MOIETY_OK;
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
    const file_path path = path_join(folder, METRICS_NAME);
    input_file old = {0};
    kept_lines kept = {.last_step = (double)step};
    moiety_status status = path_exists(path.text) ? input_open(&old, path.text, err) : MOIETY_OK;
    if (!status) status = metrics_read(&old, keep_line, &kept, err);
    if (!status && kept.length == 0 && old.size > 0) status = set_aside(path.text, notes, err);
    char last = '\n';
    if (!status && kept.length) status = input_read(&old, kept.length - 1, &last, 1, err);
    input_close(&old);
    if (!status) status = output_continue(log, path.text, kept.length, err);
    return status || last == '\n' ? status : output_write(log, "\n", 1, err);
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
