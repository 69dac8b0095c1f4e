/* `moiety inspect`: describing a model or a checkpoint, and verifying its checksums. */
#include "tools/adapted_model.h"
#include "tools/tool_input.h"

#include "base/float_mode.h"
#include "checkpoint/reader.h"
#include "checkpoint/run_folder.h"
#include "config/task_config.h"
#include "model/lora.h"

#include <math.h>
#include <stdlib.h>

typedef struct {
    tool_input input;
    const char *base; /* of an adapter, if the user names it */
    model_origin origin;
    json_object *out, *damage;
    /* Set if config.json cannot be read as a config, or exceeds moiety's limits. */
    moiety_error bad_config;
    moiety_status status;
    moiety_error *err;
} inspection;

static void add_field(inspection *in, const char *key, json_object *value)
{
    json_object_object_add(in->out, key, value);
}

/* Adds damage to the report. Any other failure ends the inspection. */
static void handle_status(inspection *in, moiety_status status, const moiety_error *problem)
{
    if (status == MOIETY_DAMAGED)
        json_object_array_add(in->damage, json_lossy_string(problem->message));
    else if (status && !in->status)
        in->status = FAIL(in->err, status, "%s", problem->message);
}

static void verify_files(inspection *in, progress_counter progress)
{
    json_object *manifest = in->origin.record.manifest;
    const char *stem =
        in->origin.part == PART_EMA ? checkpoint_stem(&in->origin.record, PART_EMA) : NULL;
    progress.total = manifest_bytes(manifest, stem);
    int64_t checked = 0;
    const char *name;
    const json_object *entry;
    JSON_FOREACH (manifest, name, entry) {
        if (in->status || !name_has_stem(name, stem)) continue;
        moiety_error problem;
        handle_status(in,
                      manifest_verify_file(manifest, in->origin.folder.text, name,
                                           (verification){.progress = &progress}, &problem),
                      &problem);
        checked++;
    }
    add_field(in, "checked_files", json_object_new_int64(checked));
}

static json_object *describe_part(const listing *l, state_part part)
{
    json_object *types = json_object_new_object();
    double elements = 0;
    for (int64_t i = 0; i < l->count; i++) {
        const stored_tensor *t = &l->tensors[i].stored;
        const int64_t so_far = json_as_int(json_object_object_get(types, t->type_name));
        json_object_object_add(types, t->type_name, json_object_new_int64(so_far + 1));
        elements += shape_elements(t->shape);
    }
    return JSON_OBJECT({"name", json_object_new_string(state_part_names(part).name)},
                       {"tensors", json_object_new_int64(l->count)},
                       {"elements", json_object_new_int64((int64_t)fmin(elements, 0x1p62))},
                       {"bytes", json_object_new_int64(listing_bytes(l))},
                       {"files", json_object_new_int64((int64_t)l->files.count)}, {"types", types});
}

/* Describes each part. In a damaged checkpoint, a part that cannot be listed is left out. */
static void describe_parts(inspection *in)
{
    json_object *parts = json_object_new_array();
    for (state_part part = 0; !in->status && part < PART_COUNT; part++) {
        if (!in->input.has[part]) continue;
        listing l;
        const moiety_status status = tool_input_list(&l, &in->input, part, in->err);
        if (!status) json_object_array_add(parts, describe_part(&l, part));
        if (status && (status != MOIETY_BAD_INPUT || json_item_count(in->damage) == 0))
            in->status = status;
        listing_free(&l);
    }
    add_field(in, "parts", parts);
}

static moiety_status check_tensors(const char *folder, const model_spec *spec, moiety_error *err)
{
    param_table params;
    tensor_reader reader = {0};
    moiety_status status = param_table_init(&params, spec, err);
    if (!status) status = reader_open(&reader, folder, PART_WEIGHTS, &params, err);
    reader_close(&reader);
    param_table_free(&params);
    return status;
}

static void add_sizes(inspection *in, const model_spec *spec)
{
    const struct {
        const char *key;
        double value;
    } sizes[] = {{"layers", (double)spec->layers},
                 {"width", (double)spec->width},
                 {"experts", (double)spec->moe.experts},
                 {"experts_per_token", (double)spec->moe.router.top_k},
                 {task_config_of(spec->family->task)->outputs_key, (double)spec->vocab},
                 {"parameters", count_parameters(spec, false)},
                 {"active_parameters", count_parameters(spec, true)}};
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        add_field(in, sizes[i].key, json_object_new_int64((int64_t)fmin(sizes[i].value, 0x1p62)));
}

/* A model that moiety cannot run is still described, with the reason under "unusable". */
static void note_if_unusable(inspection *in, moiety_status status, const moiety_error *problem)
{
    if (status == MOIETY_BAD_INPUT)
        add_field(in, "unusable", json_lossy_string(problem->message));
    else
        handle_status(in, status, problem);
}

static void describe_model(inspection *in)
{
    const char *folder = in->input.path.text;
    model_config config = {0};
    model_spec spec;
    moiety_error problem;
    moiety_status status = config_add_folder(&config, folder, &problem);
    const bool is_unreadable = status && path_exists(path_join(folder, "config.json").text);
    json_object *type =
        json_object_object_get(config.wrapper ? config.wrapper : config.values, "model_type");
    if (json_object_is_type(type, json_type_string))
        add_field(in, "model_type", json_object_get(type));
    if (!status) status = config_describe(&config, &spec, NULL, &problem);
    if (!status) add_sizes(in, &spec);
    if (!status) status = refuse_model_with_adapter(folder, &problem);
    if (!status) status = check_tensors(folder, &spec, &problem);
    if (status == MOIETY_BAD_INPUT && (is_unreadable || config_exceeds_limits(&config)))
        in->bad_config = problem;
    note_if_unusable(in, status, &problem);
    config_free(&config);
}

static void describe_factors(json_object *out, const param_table *t)
{
    const lora_pair *experts = lora_first_pair(t, true), *first = lora_usual_pair(t);
    int64_t elements = 0;
    for (const param_info *p = t->entries; p < t->entries + t->count; p++)
        elements += param_is_trainable(p) ? param_size(p) : 0;
    json_object_object_add(out, "rank", json_object_new_int64(first->rank));
    json_object_object_add(out, "alpha", json_object_new_double(first->alpha));
    json_object_object_add(out, "expert_rank", json_object_new_int64(experts ? experts->rank : 0));
    json_object_object_add(out, "trainable_parameters", json_object_new_int64(elements));
}

static void describe_adapter(inspection *in)
{
    adapted_model m = {0};
    moiety_error problem;
    moiety_status status = adapted_model_open(&m, in->input.path.text, in->base, &problem);
    json_object *out = JSON_OBJECT(
        {"base", json_lossy_string(m.folder.base.name.text)},
        {"trained_over", json_object_new_string(quantization_name(m.folder.trained_over))});
    if (!status) {
        add_field(in, "model_type", json_object_new_string(saved_model_type(&m.params.spec)));
        add_sizes(in, &m.params.spec);
        describe_factors(out, &m.params);
        status = adapted_model_check_base(&m, &problem);
    }
    add_field(in, "adapter", out);
    note_if_unusable(in, status, &problem);
    adapted_model_close(&m);
}

static void list_checkpoints(inspection *in, const char *run)
{
    step_list list = {0};
    json_object *names = json_object_new_array();
    if (!in->status) in->status = list_steps(&list, run, in->err);
    for (size_t i = list.count; i > 0; i--)
        json_object_array_add(
            names, json_object_new_string(path_name(step_folder(run, list.steps[i - 1]).text)));
    add_field(in, "checkpoints", names);
    free(list.steps);
}

static void inspect_folder(inspection *in, const char *given_path, progress_counter progress)
{
    moiety_error problem;
    const moiety_status status = model_origin_find(&in->origin, in->input.path.text, &problem);
    const bool has_record = in->origin.record.manifest;
    const char *kind = in->origin.part == PART_EMA ? "average" : "checkpoint";
    add_field(in, "kind", json_object_new_string(has_record || status ? kind : "model"));
    handle_status(in, status, &problem);
    (in->input.is_adapter ? describe_adapter : describe_model)(in);
    if (has_record) {
        add_field(in, "trainer", record_to_json(&in->origin.record));
        verify_files(in, progress);
    }
    if (*in->bad_config.message && json_item_count(in->damage) == 0)
        handle_status(in, MOIETY_BAD_INPUT, &in->bad_config);
    if (latest_step(given_path) >= 0) list_checkpoints(in, given_path);
}

moiety_status moiety_inspect_with(char **json, const char *path, const char *base,
                                  moiety_progress_callback report, void *user, moiety_error *err)
{
    const fenv_t caller_mode = float_mode_pin();
    inspection in = {.base = base,
                     .out = json_object_new_object(),
                     .damage = json_object_new_array(),
                     .err = err};
    in.status = tool_input_find(&in.input, path, err);
    if (!in.status && base && !in.input.is_adapter)
        in.status = REFUSE(err, "%s is no adapter, and so has no base; leave out --base", path);
    add_field(&in, "path", json_lossy_string(in.input.path.text));
    if (in.input.is_file)
        add_field(&in, "kind", json_object_new_string("file"));
    else if (!in.status)
        inspect_folder(&in, path, (progress_counter){report, user});
    describe_parts(&in);
    add_field(&in, "damage", in.damage);
    record_free(&in.origin.record);
    const moiety_status status = return_json(json, in.out, in.status, err);
    float_mode_restore(&caller_mode);
    return status;
}

moiety_status moiety_inspect(char **json, const char *path, moiety_progress_callback report,
                             void *user, moiety_error *err)
{
    return moiety_inspect_with(json, path, NULL, report, user, err);
}
