/* A config.json, on to its list of tensors, its saved form and a step. */
#include "uses.h"

#include "checkpoint/reader.h"
#include "config/config.h"

static void list_tensors(const model_spec *spec)
{
    enum { MAX_BLOCKS = 2048 };
    if (spec->layers * (1 + spec->moe.experts) > MAX_BLOCKS) return;
    param_table c;
    const bool listed = passes(param_table_init(&c, spec, &problem));
    for (int64_t i = 0; listed && i < c.count; i = range_end(params_saved_with(&c, i))) {
        const param_info *e = &c.entries[i];
        const int64_t first_expert = i - max_i64(e->expert, 0) * e->decl->parts;
        EXPECT(param_find(&c, e->decl->module, param_declared_name(e).text) == first_expert);
        EXPECT(*param_saved_name(&c, i).text && shape_elements(saved_shape(&c, i)) >= 1);
    }
    param_table_free(&c);
}

/* What is saved must open again, as the same model. */
static void save_and_reopen(const model_config *config, const model_spec *spec)
{
    json_object *saved = config_for_saving(config, spec);
    EXPECT(saved && !json_write_file(saved, "saved.json", &problem));
    model_config again = {0};
    model_spec same;
    EXPECT(!config_add_file(&again, "saved.json", &problem));
    EXPECT(!config_describe(&again, &same, NULL, &problem));
    EXPECT(count_parameters(&same, false) == count_parameters(spec, false));
    EXPECT(memcmp(same.layer_flags, spec->layer_flags, sizeof same.layer_flags) == 0);
    config_free(&again);
    json_object_put(saved);
}

static void exercise(void)
{
    model_config config = {0};
    model_spec spec;
    if (passes(config_add_folder(&config, ".", &problem)) &&
        passes(config_describe(&config, &spec, NULL, &problem))) {
        list_tensors(&spec);
        save_and_reopen(&config, &spec);
        put_data();
        put_text("run.yaml", "{model: {config: config.json}, train: {steps: 1, global_batch: 2}, "
                             "optimizer: {lr: 0.1}, output: {dir: out}}");
        const bool images = task_of(&spec)->input == INPUT_IMAGES;
        use_run("run.yaml",
                NAMES(images ? "data.train=images.npy" : "data.train=text.txt", "data.seq_len=3"),
                images ? 1 : 2);
    }
    config_free(&config);
}

const fuzz_target target = {NAMES("config.json", GENERATION_CONFIG), .exercise = exercise};
