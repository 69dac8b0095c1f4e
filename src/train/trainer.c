/* The trainer's accessors: its step counts, metrics, profile and notes. */
#include "train/trainer.h"

#include <string.h>

/* With train.epochs, the remaining steps are counted from the position in the data, because earlier
 * jobs may have used a different global batch. */
void trainer_count_steps(moiety_trainer *t)
{
    const moiety_run *run = t->run;
    const int64_t per_epoch = t->inputs.train.order.count, global_batch = run->train.global_batch;
    const int64_t remaining = max_i64(run->train.epochs * per_epoch - t->progress.position, 0);
    t->total_steps = run->train.epochs
                         ? t->progress.step + ceil_div(remaining % per_epoch, global_batch) +
                               remaining / per_epoch * ceil_div(per_epoch, global_batch)
                         : run->train.steps;
    t->last_step =
        run->train.stop_at ? min_i64(run->train.stop_at, t->total_steps) : t->total_steps;
}

bool moiety_trainer_done(const moiety_trainer *t)
{
    return t->progress.step >= t->last_step && !t->validation_is_pending;
}

void moiety_trainer_interrupt(moiety_trainer *t)
{
    t->runner.cancel.requested = true;
    if (t->was_interrupted) *t->was_interrupted = true;
}

void trainer_update_checkpoint_path(moiety_trainer *t)
{
    t->checkpoint = step_folder(held_folder_display_path(&t->folder.dir).text, t->folder.newest);
}

static double count_trainable(const param_table *params)
{
    double count = 0;
    for (const param_info *entry = params->entries; entry < params->entries + params->count;
         entry++)
        count += param_is_trainable(entry) ? (double)param_size(entry) : 0;
    return count;
}

double moiety_trainer_value(const moiety_trainer *t, const char *name)
{
    if (strcmp(name, "step") == 0) return (double)t->progress.step;
    if (strcmp(name, "last_step") == 0) return (double)t->last_step;
    if (strcmp(name, "parameters") == 0) return count_parameters(&t->inputs.spec, false);
    if (strcmp(name, "active_parameters") == 0) return count_parameters(&t->inputs.spec, true);
    if (strcmp(name, "trainable_parameters") == 0) return count_trainable(&t->params);
    return metrics_value(t->latest_line, name);
}

void moiety_trainer_start_profile(moiety_trainer *t)
{
    t->profile = (profile){.current = SECTION_OTHER, .waited = t->world ? &t->world->waited : NULL};
    t->dev->profile = &t->profile;
}

const char *moiety_trainer_profile(const moiety_trainer *t, size_t index, double *seconds)
{
    if (index >= SECTION_COUNT) return NULL;
    *seconds = t->profile.seconds[index];
    return section_name((section_id)index);
}

const char *moiety_trainer_checkpoint(const moiety_trainer *t)
{
    return trainer_has_checkpoint(t) ? t->checkpoint.text : NULL;
}

const char *moiety_trainer_next_note(moiety_trainer *t)
{
    if (t->notes_read < t->notes.count) {
        error_set(&t->current_note, "%s", t->notes.items[t->notes_read++]);
        held_folder_rewrite_message(&t->folder.dir, &t->current_note);
        return t->current_note.message;
    }
    text_list_clear(&t->notes);
    t->notes_read = 0;
    return NULL;
}
