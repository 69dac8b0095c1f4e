/* Fuzzes config.json, and then builds the parameter table, saves the config and trains a step. */
#include "workloads.h"

#include "checkpoint/reader.h"
#include "config/config.h"

static void list_tensors(const model_spec *spec)
{
    enum { MAX_BLOCKS = 2048 };
    if (spec->layers * (1 + spec->moe.experts) > MAX_BLOCKS) return;
    param_table table;
    const bool listed = succeeded(param_table_init(&table, spec, &last_error));
    for (int64_t i = 0; listed && i < table.count; i = range_end(params_saved_with(&table, i))) {
        const param_info *e = &table.entries[i];
        const int64_t first_expert = i - max_i64(e->expert, 0) * e->decl->parts;
        EXPECT(param_find(&table, e->decl->module, param_declared_name(e).text) == first_expert);
        EXPECT(*param_saved_name(&table, i).text && shape_elements(saved_shape(&table, i)) >= 1);
    }
    param_table_free(&table);
}

/* A saved config must load again, and describe the same model. */
static void save_and_reopen(const model_config *config, const model_spec *spec)
{
    json_object *saved = config_for_saving(config, spec);
    EXPECT(saved && !json_write_file(saved, "saved.json", &last_error));
    model_config again = {0};
    model_spec same;
    EXPECT(!config_add_file(&again, "saved.json", &last_error));
    EXPECT(!config_describe(&again, &same, NULL, &last_error));
    EXPECT(count_parameters(&same, false) == count_parameters(spec, false));
    EXPECT(memcmp(same.is_dense, spec->is_dense, sizeof same.is_dense) == 0);
    EXPECT(memcmp(same.layer_types, spec->layer_types, sizeof same.layer_types) == 0);
    config_free(&again);
    json_object_put(saved);
}

static void exercise(void)
{
    model_config config = {0};
    model_spec spec;
    if (succeeded(config_add_folder(&config, ".", &last_error)) &&
        succeeded(config_describe(&config, &spec, NULL, &last_error))) {
        list_tensors(&spec);
        save_and_reopen(&config, &spec);
        write_sample_data();
        write_text("run.yaml", "{model: {config: config.json}, train: {steps: 1, global_batch: 2}, "
                               "optimizer: {lr: 0.1}, output: {dir: out}}");
        const bool images = task_of(&spec)->input == INPUT_IMAGES;
        exercise_run(
            "run.yaml",
            NAMES(images ? "data.train=images.npy" : "data.train=text.txt", "data.seq_len=3"),
            images ? 1 : 2);
    }
    config_free(&config);
}

const fuzz_target target = {NAMES("config.json", GENERATION_CONFIG), .exercise = exercise};
