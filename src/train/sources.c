/* Dividing the files of data.train and data.valid into sources. */
#include "train/sources.h"

#include "data/files.h"

#include <stdlib.h>

const char *data_key(int side)
{
    return side == TRAIN_FILES ? "data.train" : "data.valid";
}

moiety_status source_list_init(source_list *list, size_t count, moiety_error *err)
{
    *list = (source_list){.names = calloc(count + 1, sizeof *list->names),
                          .weights = calloc(count + 1, sizeof *list->weights),
                          .corpora = calloc(count + 1, sizeof *list->corpora),
                          .orders = calloc(count + 1, sizeof *list->orders)};
    if (!list->names || !list->weights || !list->corpora || !list->orders) return FAIL_MEMORY(err);
    list->count = count;
    return MOIETY_OK;
}

void source_list_free(source_list *list)
{
    for (size_t i = 0; i < list->count; i++) corpus_close(&list->corpora[i]);
    corpus_close(&list->joined);
    free(list->names);
    free(list->weights);
    free(list->corpora);
    free(list->orders);
    *list = (source_list){0};
}

/* A held-out fraction has the sources of the training data. */
static int side_of_files(const moiety_run *run, int side)
{
    return run->data.valid.fraction > 0 ? TRAIN_FILES : side;
}

size_t source_count(const moiety_run *run, int side)
{
    if (side_of_files(run, side) == VALID_FILES) return run->data.valid.names.count;
    return run->data.train.has_weights ? run->data.train.names.count : 1;
}

/* Returns how many of a side's paths come from the entries before `entry`. */
static size_t paths_before(const data_entries *entries, const data_split *files, int side,
                           size_t entry)
{
    size_t low = 0;
    for (size_t high = files->paths[side].count; low < high;) {
        const size_t middle = (low + high) / 2;
        if (entries->entry_of[files->patterns[side][middle]] < entry)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

source_files source_files_at(const moiety_run *run, const data_split *files, int side, size_t index)
{
    const int from = side_of_files(run, side);
    const data_entries *entries = from == TRAIN_FILES ? &run->data.train : &run->data.valid;
    const double fraction = run->data.valid.fraction;
    source_files source = {.name = entries->names.items[index],
                           .weight = entries->weights[index],
                           .paths = files->paths[from],
                           .split = {fraction, fraction > 0 && side == VALID_FILES}};
    if (source_count(run, side) == 1 || source.paths.count == 0) return source;
    const size_t first = paths_before(entries, files, from, index);
    source.paths = (text_list){source.paths.items + first,
                               paths_before(entries, files, from, index + 1) - first};
    return source;
}
