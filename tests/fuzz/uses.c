/* What a user goes on to do with files that were accepted. */
#include "uses.h"

#include "data/files.h"
#include "data/image_files.h"
#include "train/inputs.h"
#include "train/layout.h"
#include "train/run_keys.h"

#include <stdlib.h>

static bool is_here(const char *path)
{
    return !path || (!strchr(path, '/') && *path != '.');
}

static bool stays_here(const moiety_run *run)
{
    bool here = is_here(run->model.config_path) && is_here(run->model.stack_path);
    for (size_t i = 0; run_key_at(i); i++) {
        const void *field = (const char *)run + run_key_at(i)->offset;
        const text_list *paths = field;
        if (run_key_at(i)->kind == KEY_PATH) here &= is_here(*(char *const *)field);
        for (size_t k = 0; run_key_at(i)->kind == KEY_PATHS && k < paths->count; k++)
            here &= is_here(paths->items[k]);
    }
    return here;
}

static void take_a_step(moiety_run *run)
{
    run->parallel.threads = 1;
    run->train.device = DEVICE_CPU;
    run->train.precision = PRECISION_FP32;
    run->output.async_save = false;
    moiety_trainer *trainer;
    if (passes(moiety_trainer_open(&trainer, run, NULL, &problem)) &&
        !moiety_trainer_done(trainer) && passes(moiety_trainer_step(trainer, &problem)))
        passes(moiety_trainer_save(trainer, &problem));
    moiety_trainer_free(trainer);
}

static void use_settings(moiety_run *run)
{
    enum { MAX_BLOCKS = 512, MAX_TOKENS = 1 << 20, MAX_WORK = 4 << 20 };
    run_inputs in = {0};
    text_list notes = {0};
    const model_spec *spec = &in.spec;
    if (passes(inputs_read_model(&in, run, NULL, &notes, &problem)) &&
        spec->layers * (1 + spec->moe.experts) <= MAX_BLOCKS &&
        run->train.micro_batch * sequence_length(run, spec) <= MAX_TOKENS) {
        moiety_plan *plan;
        passes(moiety_plan_make(&plan, run, 2, 0, &problem));
        moiety_plan_free(plan);
        const double length = (double)sequence_length(run, spec);
        const double each = count_parameters(spec, false) + length * (double)spec->layers * 64;
        if (each * (length * (double)run->train.global_batch + 64) <= MAX_WORK) take_a_step(run);
    }
    inputs_free(&in);
    text_list_clear(&notes);
}

void use_run(const char *path, const char *const *overrides, size_t override_count)
{
    moiety_run *run;
    if (!passes(moiety_run_load(&run, path, overrides, override_count, &problem))) return;
    json_object *settings = run_shared_settings(run);
    EXPECT(settings);
    json_object_put(settings);
    if (stays_here(run)) use_settings(run);
    moiety_run_free(run);
}

static void put_bytes_array(const char *name, const char *shape, size_t count)
{
    byte_buffer file = {0};
    buffer_add(&file, NPY_MAGIC "\1\0##", NPY_MAGIC_SIZE + 4);
    buffer_format(&file, "{'descr': '|u1', 'fortran_order': False, 'shape': %s}\n", shape);
    fill_length(&file, NPY_MAGIC_SIZE + 2, 2);
    for (size_t i = 0; i < count; i++) buffer_add(&file, &(char){(char)(i % 2)}, 1);
    put_file(name, file.bytes, file.size);
    buffer_free(&file);
}

void put_data(void)
{
    if (!path_exists("text.txt")) put_text("text.txt", "\1\2\3\1\2\3\3\2\1\1\2\2\3\3\1\2\3\1\2\3");
    put_bytes_array("images.npy", "(2, 4, 4)", 32);
    put_bytes_array("labels.npy", "(2,)", 2);
}

static void cut_sequences(const corpus *c, int64_t vocab)
{
    enum { LENGTH = 7, SEQUENCES = 3 };
    const sequence_order order = order_of(c, LENGTH, true);
    batch b;
    EXPECT(!batch_init(&b, SEQUENCES, (int64_t)SEQUENCES * LENGTH, 0, &problem));
    if (order.count) EXPECT(!order_fill(&order, (range){order.count - 1, SEQUENCES}, &b, &problem));
    for (int64_t i = 0; i < b.tokens; i++) EXPECT(b.ids[i] >= 0 && b.ids[i] < vocab);
    for (int64_t i = 0; i < b.scored; i++) EXPECT(b.targets[i] >= 0 && b.targets[i] < vocab);
    batch_free(&b);
}

void use_corpus(const char *path, const char *tokenizer_name, const char *raw_type)
{
    enum { VOCAB = 300 };
    tokenizer t;
    EXPECT(!tokenizer_read_named(&t, tokenizer_name, &problem));
    const data_rules rules = {&t, VOCAB, -1, raw_type_named(raw_type), "uint16", "tokens", 1};
    corpus c;
    if (passes(corpus_open(&c, &(text_list){(char *[]){(char *)path}, 1}, &rules, &problem)))
        cut_sequences(&c, VOCAB);
    corpus_close(&c);
    tokenizer_free(&t);
}

static void cut_images(image_sources from, image_form form, int64_t classes)
{
    form.kernel = form.stride = 2;
    form.padding = 1;
    for (int64_t i = 0; i < form.channels; i++) form.deviation[i] = 1;
    image_set set;
    if (passes(images_open(&set, from, &form, classes, &problem))) {
        float *patches = calloc((size_t)image_tokens(&form), (size_t)patch_size(&form) * 4);
        EXPECT(patches);
        mapped_reader reader = {0};
        images_cut(&set, &reader, 0, patches);
        images_cut(&set, &reader, set.count - 1, patches);
        EXPECT(!mapped_reader_close(&reader, &problem));
        free(patches);
    }
    images_close(&set);
}

void use_images(const char *images, const char *labels)
{
    enum { MAX_SIDE = 64 };
    const image_sources from = {&(text_list){(char *[]){(char *)images}, 1},
                                &(text_list){(char *[]){(char *)labels}, labels != NULL}, "labels"};
    image_form form = {0};
    int64_t classes;
    if (!passes(images_find_sizes(&form, from, &problem))) return;
    if (!passes(images_find_classes(&classes, from, &problem))) classes = 3;
    form.channels = clamp_i64(form.channels, 1, MAX_CHANNELS);
    form.height = clamp_i64(form.height, 1, MAX_SIDE);
    form.width = clamp_i64(form.width, 1, MAX_SIDE);
    cut_images(from, form, classes);
}

void take_findings(moiety_status status, char **json)
{
    if (!passes(status)) return;
    json_object *findings = json_tokener_parse(*json);
    EXPECT(json_object_is_type(findings, json_type_object));
    json_object_put(findings);
    free(*json);
}
