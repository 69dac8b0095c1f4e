/* All that rank 0 does with a step's figures. */
#include "log/logger.h"

#include "log/events.h"

enum { LONGEST_PAUSE = 5000 };

moiety_status logger_open(logger *j, logger_request request, text_list *notes, moiety_error *err)
{
    *j = (logger){.pause = SPELL_STEPS};
    const int64_t step = max_i64(request.step, 0);
    moiety_status status =
        dead_expert_monitor_start(&j->dead_expert_monitor, request.layers, request.experts, err);
    if (!status) status = metrics_open(&j->metrics, request.folder, request.step, notes, err);
    if (!status) status = events_cut_back(request.folder, step, err);
    if (!status && request.tensorboard) status = events_open(&j->events, request.folder, step, err);
    return status;
}

/* Each save has synced the lines that count. */
void logger_close(logger *j)
{
    output_abandon(&j->metrics);
    output_abandon(&j->events);
    dead_expert_monitor_free(&j->dead_expert_monitor);
}

static moiety_status tell_of_dead(const dead_expert_monitor *v, int64_t step, text_list *notes,
                                  moiety_error *err)
{
    if (v->dead == 0)
        return text_list_add(notes, err, "step %lld: every expert gets tokens again",
                             (long long)step);
    byte_buffer names = {0};
    dead_expert_monitor_name_dead(v, &names);
    const moiety_status status =
        names.failed
            ? FAIL_MEMORY(err)
            : text_list_add(notes, err,
                            "warning: step %lld: %lld of %lld experts %s dead, with under 1%% of "
                            "an even share in steps %lld to %lld (%s); if that lasts, see to "
                            "router.balance and its weight, or lower optimizer.lr",
                            (long long)step, (long long)v->dead, (long long)v->dead + v->living,
                            v->dead == 1 ? "is" : "are", (long long)v->judged.begin,
                            (long long)range_end(v->judged) - 1, names.bytes);
    buffer_free(&names);
    return status;
}

moiety_status logger_write(logger *j, const json_object *line, const int64_t *loads, bool is_last,
                           text_list *notes, moiety_error *err)
{
    moiety_status status = metrics_write(&j->metrics, line, err);
    if (!status && j->events.path) status = events_write(&j->events, line, err);
    if (status) return status;

    const int64_t step = json_as_int(json_object_object_get(line, "step"));
    dead_expert_monitor_add(&j->dead_expert_monitor, step, loads);
    if (j->dead_expert_monitor.dead == j->dead_told || (step < j->quiet_until && !is_last))
        return MOIETY_OK;
    j->dead_told = j->dead_expert_monitor.dead;
    j->pause = min_i64(2 * j->pause, LONGEST_PAUSE);
    j->quiet_until = step + j->pause;
    return tell_of_dead(&j->dead_expert_monitor, step, notes, err);
}

static moiety_status note_line_start(void *user, text_span line, int64_t next, moiety_error *err)
{
    (void)line, (void)err;
    range *last = user;
    *last = (range){range_end(*last), next - range_end(*last)};
    return MOIETY_OK;
}

moiety_status logger_replace_last(logger *j, const json_object *line, const json_object *added,
                                  moiety_error *err)
{
    input_file log;
    range last = {0};
    moiety_status status = input_open(&log, j->metrics.path, err);
    if (!status) status = metrics_read(&log, note_line_start, &last, err);
    input_close(&log);
    if (!status) status = output_cut(&j->metrics, last.begin, err);
    if (!status) status = metrics_write(&j->metrics, line, err);
    if (!status) status = output_sync(&j->metrics, err);
    return status || !j->events.path ? status : events_write(&j->events, added, err);
}
