/* What a trainer tells of itself. */
#include "train/trainer.h"

#include <string.h>

/* The batch may have been another until now, so epochs are counted on from the position. */
void trainer_count_steps(moiety_trainer *t)
{
    const moiety_run *run = t->run;
    const int64_t all = t->inputs.train_order.count, most = run->train.global_batch;
    const int64_t left = max_i64(run->train.epochs * all - t->at.position, 0);
    t->steps = run->train.epochs
                   ? t->at.step + ceil_div(left % all, most) + left / all * ceil_div(all, most)
                   : run->train.steps;
    t->last_step = run->train.stop_at ? min_i64(run->train.stop_at, t->steps) : t->steps;
}

bool moiety_trainer_done(const moiety_trainer *t)
{
    return t->at.step >= t->last_step && !t->validation_is_pending;
}

void moiety_trainer_interrupt(moiety_trainer *t)
{
    t->runner.cancel.requested = true;
    if (t->was_interrupted) *t->was_interrupted = true;
}

void trainer_name_checkpoint(moiety_trainer *t)
{
    t->checkpoint = step_folder(held_folder_place(&t->folder.place).text, t->folder.newest);
}

static double count_trainable(const param_table *c)
{
    double count = 0;
    for (const param_info *entry = c->entries; entry < c->entries + c->count; entry++)
        count += param_is_trainable(entry) ? (double)param_size(entry) : 0;
    return count;
}

double moiety_trainer_value(const moiety_trainer *t, const char *name)
{
    if (strcmp(name, "step") == 0) return (double)t->at.step;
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
        error_set(&t->reworded_note, "%s", t->notes.items[t->notes_read++]);
        held_folder_reword(&t->folder.place, &t->reworded_note);
        return t->reworded_note.message;
    }
    text_list_clear(&t->notes);
    t->notes_read = 0;
    return NULL;
}
