/* Reading a stack's config for PyTorch, with the command's own reader. */
#include "native.h"

#include "base/float_mode.h"
#include "config/encoders.h"
#include "config/settings.h"
#include "formats/yaml.h"

#include <stdlib.h>

static json_t *image_to_json(const model_spec *spec, const json_t *given)
{
    const image_form *form = &spec->image;
    return json_pack("{s:o, s:I, s:[III], s:o, s:o}", "config",
                     config_for_saving(&(model_config){(json_t *)given}, spec), "classes",
                     (json_int_t)spec->vocab, "shape", (json_int_t)form->channels,
                     (json_int_t)form->height, (json_int_t)form->width, "mean",
                     json_floats(form->mean, form->channels), "std",
                     json_floats(form->deviation, form->channels));
}

static moiety_status describe(model_spec *spec, const json_t *given, const char *path,
                              text_list *notes, moiety_error *err)
{
    if (json_object_get(given, "model_type") || json_object_get(given, "stack")) {
        model_config config = {0};
        moiety_status status = config_add_copy(&config, given, NULL, path ? path : "config", err);
        if (!status && !config_is_classifier(&config))
            status =
                REFUSE(err, "%smodel_type is %s; pass an encoder's keys, or a config of type %s",
                       config.source, json_quote(json_object_get(given, "model_type")).text,
                       classifier_family.model_type);
        if (!status) status = config_describe(&config, spec, notes, err);
        config_free(&config);
        return status;
    }
    char *place = text_format("%s%s", path ? path : "", path ? ": " : "");
    const moiety_status status =
        place ? encoders_describe(&spec->encoders, given, place, notes, err) : FAIL_MEMORY(err);
    free(place);
    return status;
}

static moiety_status report(char **json, const model_spec *spec, const json_t *given,
                            const text_list *notes, moiety_error *err)
{
    json_t *out = json_pack("{s:[], s:[]}", "encoders", "notes");
    moiety_status status = MOIETY_OK;
    for (int i = 0; i < spec->encoders.count; i++)
        json_append(json_object_get(out, "encoders"), encoder_to_json(&spec->encoders.at[i]),
                    &status, err);
    for (size_t i = 0; i < notes->count; i++)
        json_append(json_object_get(out, "notes"), json_string_nocheck(notes->items[i]), &status,
                    err);
    if (spec->family) json_put(out, "image", image_to_json(spec, given), &status, err);
    if (!status && !(*json = json_file_text(out))) status = FAIL_MEMORY(err);
    json_decref(out);
    return status;
}

static moiety_status load_dumped(json_t **given, const char *text, moiety_error *err)
{
    moiety_error why;
    const moiety_status status = json_load_text(given, text, strlen(text), false, &why);
    if (status == MOIETY_NO_MEMORY) return FAIL_MEMORY(err);
    return status ? REFUSE(err, "the config:%s; mend that value", why.message) : MOIETY_OK;
}

moiety_status moiety_py_describe_stack(char **json, const char *path, const char *text,
                                       moiety_error *err)
{
    *json = NULL;
    const fenv_t callers = float_mode_pin();
    json_t *given = NULL;
    moiety_status status =
        path ? yaml_read_json(&given, path, err) : load_dumped(&given, text, err);
    model_spec spec = {0};
    text_list notes = {0};
    if (!status) status = describe(&spec, given, path, &notes, err);
    if (!status) status = report(json, &spec, given, &notes, err);
    text_list_clear(&notes);
    json_decref(given);
    float_mode_restore(&callers);
    return status;
}
