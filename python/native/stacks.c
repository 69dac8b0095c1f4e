/* Parses the config of an mt.Stack, with the same code as `moiety train`. */
#include "native.h"

#include "base/float_mode.h"
#include "config/encoders.h"
#include "config/settings.h"
#include "formats/yaml.h"

#include <stdlib.h>

static json_object *image_to_json(const model_spec *spec, const json_object *given)
{
    const image_form *image = &spec->image;
    return JSON_OBJECT({"config", config_for_saving(&(model_config){(json_object *)given}, spec)},
                       {"classes", json_object_new_int64(spec->vocab)},
                       {"shape", JSON_ARRAY(json_object_new_int64(image->channels),
                                            json_object_new_int64(image->height),
                                            json_object_new_int64(image->width))},
                       {"mean", json_float_array(image->mean, image->channels)},
                       {"std", json_float_array(image->deviation, image->channels)});
}

/* Fills `spec` from a classifier's config.json, or only its encoders from a bare stack config. */
static moiety_status parse_config(model_spec *spec, const json_object *given, const char *path,
                                  text_list *notes, moiety_error *err)
{
    if (json_has(given, "model_type") || json_has(given, "stack")) {
        model_config config = {0};
        moiety_status status = config_add_copy(&config, given, NULL, path ? path : "config", err);
        if (!status && config_task(&config) != TASK_IMAGE_CLASSIFIER)
            status =
                REFUSE(err, "%smodel_type is %s; pass an encoder's keys, or a config of type %s",
                       config.source, json_quote_key(given, "model_type").text,
                       classifier_family.model_type);
        if (!status) status = config_describe(&config, spec, notes, err);
        config_free(&config);
        return status;
    }
    char *message_prefix = text_format("%s%s", path ? path : "", path ? ": " : "");
    const moiety_status status =
        message_prefix ? encoders_describe(&spec->encoders, given, message_prefix, notes, err)
                       : FAIL_MEMORY(err);
    free(message_prefix);
    return status;
}

static moiety_status spec_to_json_text(char **json, const model_spec *spec,
                                       const json_object *given, const text_list *notes,
                                       moiety_error *err)
{
    json_object *out =
        JSON_OBJECT({"encoders", json_object_new_array()}, {"notes", json_object_new_array()});
    for (int i = 0; i < spec->encoders.count; i++)
        json_object_array_add(json_object_object_get(out, "encoders"),
                              encoder_to_json(&spec->encoders.at[i]));
    for (size_t i = 0; i < notes->count; i++)
        json_object_array_add(json_object_object_get(out, "notes"),
                              json_lossy_string(notes->items[i]));
    if (spec->family) json_object_object_add(out, "image", image_to_json(spec, given));
    *json = json_file_text(out);
    json_object_put(out);
    return *json ? MOIETY_OK : FAIL_MEMORY(err);
}

static moiety_status parse_json_text(json_object **given, const char *text, moiety_error *err)
{
    json_syntax_error syntax;
    const moiety_status status =
        json_parse(given, (text_span){text, strlen(text)}, "the config", SHORT_JSON, &syntax, err);
    return syntax.problem ? REFUSE(err, "in the config, %s; fix that value", syntax.problem)
                          : status;
}

moiety_status moiety_py_describe_stack(char **json, const char *path, const char *text,
                                       moiety_error *err)
{
    *json = NULL;
    const fenv_t callers_mode = float_mode_pin();
    json_object *given = NULL;
    moiety_status status =
        path ? yaml_read_json(&given, path, err) : parse_json_text(&given, text, err);
    model_spec spec = {0};
    text_list notes = {0};
    if (!status) status = parse_config(&spec, given, path, &notes, err);
    if (!status) status = spec_to_json_text(json, &spec, given, &notes, err);
    text_list_clear(&notes);
    json_object_put(given);
    float_mode_restore(&callers_mode);
    return status;
}
