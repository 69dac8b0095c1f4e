/* Builds the model_spec from a config of any task, and checks the model's total size. */
#include "config/task_config.h"
#include "model/modules.h"

enum { MAX_TENSORS = 1 << 20 };
/* This limit keeps a model's size in bytes within 64 bits. */
#define MAX_PARAMETERS 1e15

const task_config *task_config_of(task_kind kind)
{
    static const task_config tasks[TASK_COUNT] = {
        [TASK_LANGUAGE_MODEL] = {.describe = describe_language_model,
                                 .for_saving = language_model_for_saving,
                                 .add_settings = add_language_model_settings,
                                 .outputs_key = "vocab_size",
                                 .layers_key = "num_hidden_layers",
                                 .layers_phrase = "num_hidden_layers makes"},
        [TASK_IMAGE_CLASSIFIER] = {.describe = describe_classifier,
                                   .for_saving = classifier_for_saving,
                                   .add_settings = add_classifier_settings,
                                   .outputs_key = "num_labels",
                                   .layers_key = "stack",
                                   .layers_phrase = "stack has layers that make"}};
    return &tasks[kind];
}

task_kind config_task(const model_config *config)
{
    const json_object *type = json_object_object_get(config->values, "model_type");
    return string_equals(type, classifier_family.model_type) ? classifier_family.task
                                                             : TASK_LANGUAGE_MODEL;
}

static void check_totals(key_reader *r, const model_spec *spec)
{
    const task_config *keys = task_config_of(spec->family->task);
    const char *location = config_key_location(r->config, keys->layers_key),
               *layers = keys->layers_phrase;
    const long long tensors = count_tensors(spec);
    const double parameters = count_parameters(spec, false);
    if (tensors > MAX_TENSORS)
        r->status = REFUSE(
            r->err,
            "%s%s %lld tensors, including those of the experts, and the limit is %d; use fewer "
            "layers or experts",
            location, layers, tensors, MAX_TENSORS);
    else if (parameters > MAX_PARAMETERS)
        r->status = REFUSE(r->err,
                           "%s%s %.3g parameters at these sizes, and the limit is %g; use smaller "
                           "sizes",
                           location, layers, parameters, MAX_PARAMETERS);
    r->exceeds_limit = r->status;
}

static void describe(key_reader *r, model_spec *spec)
{
    task_config_of(config_task(r->config))->describe(r, spec);
    if (!r->status) check_totals(r, spec);
}

moiety_status config_describe(const model_config *config, model_spec *spec, text_list *notes,
                              moiety_error *err)
{
    key_reader r = {.config = config, .notes = notes, .err = err};
    describe(&r, spec);
    return r.status;
}

bool config_exceeds_limits(const model_config *config)
{
    key_reader r = {.config = config};
    describe(&r, &(model_spec){0});
    return r.exceeds_limit;
}
