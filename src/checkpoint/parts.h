/* The names of the parts of the training state: the weights, each optimizer moment, and the EMA. */
#pragma once

#include "base/file.h"
#include "optim/optimizer.h"

#define EMA_FOLDER "ema"
#define ADAPTER_STEM "adapter_model"
#define ADAPTER_CONFIG "adapter_config.json"
#define BASE_RECORD "base_model.json"
#define BASE_NAME_KEY "base_model_name_or_path" /* in ADAPTER_CONFIG */

typedef struct {
    const char *name;   /* shown by inspect, diff and convert */
    const char *stem;   /* the start of its files' paths, relative to the checkpoint */
    const char *prefix; /* precedes its tensor names where all parts share one namespace */
} part_names;

static inline part_names state_part_names(state_part part)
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

/* Returns whether the part is saved as a Hugging Face folder, as the weights and the EMA are. */
static inline bool part_is_model(state_part part)
{
    return part == PART_WEIGHTS || part == PART_EMA;
}

/* Returns the part's stem in a Hugging Face folder, or in a PEFT folder. */
static inline const char *part_stem(state_part part, bool of_adapter)
{
    if (!of_adapter || !part_is_model(part)) return state_part_names(part).stem;
    return part == PART_EMA ? EMA_FOLDER "/" ADAPTER_STEM : ADAPTER_STEM;
}

static inline file_path part_folder(const char *checkpoint, state_part part)
{
    return path_parent(path_join(checkpoint, state_part_names(part).stem).text);
}
