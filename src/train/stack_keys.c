/* Applying the run-file key model.stack to a model's config. */
#include "train/stack_keys.h"

#include "config/encoders.h"
#include "formats/yaml.h"

static moiety_status set_stack(model_config *config, const moiety_run *run, moiety_error *err)
{
    const char *path = run->model.stack_path, *location = run_key_location(run, "model.stack");
    const json_object *type = json_object_object_get(config->values, "model_type");
    if (json_has(config->values, "model_type") && config_task(config) != TASK_IMAGE_CLASSIFIER)
        return REFUSE(err, "%s: model.stack is for a classifier, but %smodel_type is %s; keep one",
                      location, config_key_location(config, "model_type"), json_quote(type).text);
    json_object *stacks = json_copy(run->model.stack);
    moiety_status status = path ? yaml_read_json(&stacks, path, err) : MOIETY_OK;
    if (status) return run_prefix_error(run, "model.stack", status, err);
    /* Errors about missing keys use the location of the config's first key, so model_type is set
     * first. */
    status = config_set_owned(
        config, "model_type", json_object_new_string(classifier_family.model_type),
        text_format("%s: model.config.", run_key_location(run, "model.config")), err);
    if (!status)
        return config_set_owned(
            config, "stack", stacks,
            path ? text_format("%s: ", path) : text_format("%s: model.", location), err);
    json_object_put(stacks);
    return status;
}

static moiety_status apply_stack_edits(model_config *config, const moiety_run *run,
                                       moiety_error *err)
{
    json_object *stacks = json_copy(json_object_object_get(config->values, "stack")), *value;
    moiety_status status = MOIETY_OK;
    const char *key;
    JSON_FOREACH (run->model.stack_edits, key, value) {
        status = stacks && config_task(config) == TASK_IMAGE_CLASSIFIER
                     ? encoders_set_key(&stacks, key, value, err)
                     : REFUSE(err, "the model has no stack; give one, as model.stack");
        if (!status) continue;
        error_prefix(err, "model.stack.%s", key);
        json_object_put(stacks);
        return status;
    }
    const char *location = config_key_location(config, "stack");
    return config_set_owned(config, "stack", stacks,
                            text_format("with its overrides, %s", location), err);
}

moiety_status apply_stack_keys(model_config *config, const moiety_run *run, moiety_error *err)
{
    const moiety_status status = run_has_stack(run) ? set_stack(config, run, err) : MOIETY_OK;
    return status || !run->model.stack_edits ? status : apply_stack_edits(config, run, err);
}
