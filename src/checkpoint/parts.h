/* The names that the parts of a run's state go by. */
#pragma once

#include "base/file.h"
#include "optim/optimizer.h"

#define EMA_FOLDER "ema"

typedef struct {
    const char *name;   /* in reports */
    const char *stem;   /* of its files, from the checkpoint's folder */
    const char *prefix; /* of its tensors, where all parts share one list of names */
} part_names;

static inline part_names names_of(state_part part)
{
    static const part_names names[PART_COUNT] = {
        [PART_WEIGHTS] = {"weights", "model", ""},
        [PART_EXP_AVG] = {"exp_avg", "optimizer/exp_avg", "optimizer/exp_avg/"},
        [PART_EXP_AVG_SQ] = {"exp_avg_sq", "optimizer/exp_avg_sq", "optimizer/exp_avg_sq/"},
        [PART_MOMENTUM_BUFFER] = {"momentum_buffer", "optimizer/momentum_buffer",
                                  "optimizer/momentum_buffer/"},
        [PART_EMA] = {"ema", EMA_FOLDER "/model", EMA_FOLDER "/"}};
    return names[part];
}

/* The weights and their average: the parts that are Hugging Face folders. */
static inline bool part_is_model(state_part part)
{
    return part == PART_WEIGHTS || part == PART_EMA;
}

static inline file_path part_folder(const char *checkpoint, state_part part)
{
    return path_parent(path_join(checkpoint, names_of(part).stem).text);
}
