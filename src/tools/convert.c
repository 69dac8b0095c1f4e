/* `moiety convert`: copying a model or a checkpoint with another dtype or shard size, without its
 * training state, upcycled to an MoE, or with its adapter merged. */
#include "tools/merge.h"
#include "tools/tensor_cast.h"
#include "tools/tool_input.h"
#include "tools/upcycle.h"

#include "base/float_mode.h"
#include "base/folder.h"
#include "base/unexpanded.h"
#include "checkpoint/run_folder.h"
#include "config/wrapper_config.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    tool_input from; /* `from.has` lists only the parts to convert */
    model_origin origin;
    bool keeps_record;
    dtype type; /* DTYPE_OTHER keeps each tensor's dtype */
    int64_t shard_bytes;
    progress_counter progress;
    tensor_cast parts[PART_COUNT];
    upcycling upcycled; /* used instead of `parts` when upcycling */
    bool merges;        /* Then `from` is the base, and `origin` is the adapter's. */
    merging merged;
    carried_tensors *carried; /* those of a merge's base */
    carrying_set carrying;
    tensor_set sets[PART_COUNT];
    int set_count;
    json_object *manifest, *new_config;
} conversion;

static moiety_status parse_options(conversion *c, const moiety_conversion *options,
                                   moiety_error *err)
{
    static const char *const short_names[] = {
        [DTYPE_F32] = "fp32", [DTYPE_BF16] = "bf16", [DTYPE_F16] = "fp16"};
    c->type = DTYPE_OTHER;
    for (dtype type = 0; options->dtype && type < COUNT_OF(short_names); type++) {
        if (strcmp(options->dtype, short_names[type]) == 0 ||
            strcmp(options->dtype, dtype_torch_name(type)) == 0)
            c->type = type;
    }
    if (options->dtype && c->type == DTYPE_OTHER)
        return REFUSE(err, "the dtype is '%s'; use fp32, bf16 or fp16", options->dtype);
    if (options->shard_bytes < 0)
        return REFUSE(err, "the shard size is %lld; use 1 or more bytes",
                      (long long)options->shard_bytes);
    c->shard_bytes = options->shard_bytes ? options->shard_bytes : DEFAULT_SHARD_BYTES;
    return MOIETY_OK;
}

static moiety_status check_options_fit(conversion *c, const moiety_conversion *options,
                                       moiety_error *err)
{
    const char *path = c->from.path.text;
    if (!c->merges && (options->base || options->quantize))
        return REFUSE(err, "--base and --quantize are for merging; add --merge");
    if (c->merges && !c->from.is_adapter)
        return REFUSE(err, "%s is a whole model, with no adapter to merge; leave out --merge",
                      path);
    if (!c->from.is_adapter) return MOIETY_OK;
    if (options->experts || options->top_k)
        return REFUSE(
            err, "%s is an adapter; first convert it with --merge alone, and upcycle that", path);
    if (c->merges) return MOIETY_OK;
    c->shard_bytes = INT64_MAX;
    if (!options->shard_bytes) return MOIETY_OK;
    return REFUSE(
        err,
        "%s is an adapter, which PEFT reads only from one file; leave out the shard size, "
        "or add --merge for a whole model",
        path);
}

static moiety_status open_merge(conversion *c, const moiety_conversion *options, moiety_error *err)
{
    tensor_set *set = &c->sets[c->set_count++];
    moiety_status status =
        merging_open(&c->merged, c->from.path.text, options, c->type, &c->progress, set, err);
    c->from = (tool_input){c->merged.model.folder.base_folder, .has = {[PART_WEIGHTS] = true}};
    if (!status)
        status = carried_open(&c->carried, NULL, c->from.path.text, &c->merged.model.params.spec,
                              NULL, err);
    carried_prepend(set, &c->carrying, c->carried, 0);
    return status;
}

/* A config that cannot be read is reported later, by make_config. */
static moiety_status read_carried_prefixes(const char **prefixes, const char *folder,
                                           moiety_error *err)
{
    json_object *config;
    const moiety_status status =
        json_read_object(&config, path_join(folder, "config.json").text, SHORT_JSON, NULL);
    *prefixes = carried_prefixes_of(json_as_string(json_object_object_get(config, "model_type")));
    json_object_put(config);
    return status == MOIETY_NO_MEMORY ? FAIL_MEMORY(err) : MOIETY_OK;
}

static moiety_status open_source(conversion *c, const char *path, const moiety_conversion *options,
                                 moiety_error *err)
{
    const bool upcycles = options->experts || options->top_k,
               weights_only = options->weights_only || upcycles || c->merges;
    file_path folder;
    moiety_status status = find_model_folder(&folder, path, err);
    if (!status) status = tool_input_find(&c->from, folder.text, err);
    if (!status) status = check_options_fit(c, options, err);
    if (status) return status;
    status = model_origin_find(&c->origin, folder.text, err);
    if (status && !weights_only) {
        error_append(err, "; the weights alone can still be converted, with --weights-only");
        return status;
    }
    if (c->merges) return open_merge(c, options, err);
    c->keeps_record = !weights_only && c->origin.record.manifest && c->origin.part == PART_WEIGHTS;
    const char *prefixes;
    status = read_carried_prefixes(&prefixes, folder.text, err);
    for (state_part part = 0; !status && part < PART_COUNT; part++) {
        c->from.has[part] = c->from.has[part] && (part == PART_WEIGHTS || !weights_only);
        if (c->keeps_record) c->from.has[part] = checkpoint_has(&c->origin.record, part);
        if (!c->from.has[part] || upcycles) continue;
        tensor_cast *cast = &c->parts[part];
        *cast = (tensor_cast){.type = part_is_model(part) ? c->type : DTYPE_OTHER,
                              .carried_prefixes = prefixes,
                              .progress = &c->progress};
        status = tool_input_list(&cast->from, &c->from, part, err);
        if (!status)
            status = tensor_cast_as_set(cast, tool_input_stem(&c->from, part),
                                        &c->sets[c->set_count++], err);
        c->progress.total += listing_bytes(&cast->from);
    }
    if (status || !upcycles) return status;
    status = upcycling_open(&c->upcycled, folder.text, options, c->type, &c->progress,
                            &c->sets[c->set_count++], err);
    c->type = c->upcycled.type;
    return status;
}

/* Verifies the source's checksums. Otherwise the copy would get valid checksums for damaged
 * values. */
static moiety_status verify_source(conversion *c, moiety_error *err)
{
    json_object *manifest = c->origin.record.manifest;
    const verification options = {.progress = &c->progress};
    c->progress.total += manifest_bytes(
        manifest, c->keeps_record ? NULL : checkpoint_stem(&c->origin.record, c->origin.part));
    if (!c->keeps_record) return model_origin_verify(&c->origin, options, err);
    const moiety_status status = manifest_verify(manifest, c->origin.folder.text, options, err);
    if (status == MOIETY_DAMAGED)
        error_append(err,
                     "; restore it from a copy or, if the weights are intact, use --weights-only");
    return status;
}

/* Returns whether the weights have a multi-token prediction layer, which follows the config's last
 * layer. */
static bool has_prediction_layer(const listing *weights, const json_object *config)
{
    char prefix[64];
    snprintf(prefix, sizeof prefix, "model.layers.%lld.",
             (long long)json_as_int(json_object_object_get(config, "num_hidden_layers")));
    for (int64_t i = 0; i < weights->count; i++) {
        if (strncmp(weights->tensors[i].stored.name, prefix, strlen(prefix)) == 0) return true;
    }
    return false;
}

static void update_config(const conversion *c, json_object *config)
{
    json_remove(config, "transformers_weights");
    if (family_named(json_as_string(json_object_object_get(config, "model_type"))) &&
        !has_prediction_layer(&c->parts[PART_WEIGHTS].from, config))
        config_drop_mtp_layers(config);
    if (c->merged.model.params.unties_head)
        set_with_text_config(config, "tie_word_embeddings", json_object_new_boolean(false));
    if (c->merges || c->type != DTYPE_OTHER) {
        json_remove(config, "quantization_config");
        json_remove(json_object_object_get(config, "text_config"), "quantization_config");
    }
    if (c->type == DTYPE_OTHER) return;
    set_with_text_config(config, "dtype", json_object_new_string(dtype_torch_name(c->type)));
    set_with_text_config(config, "torch_dtype", json_object_new_string(dtype_torch_name(c->type)));
}

/* Leaves `new_config` NULL if the source's config.json still describes the new weights. */
static moiety_status make_config(conversion *c, moiety_error *err)
{
    if (c->from.is_adapter) return MOIETY_OK;
    const file_path path = path_join(c->from.path.text, "config.json");
    json_object *old;
    moiety_status status = json_read_object(&old, path.text, SHORT_JSON, err);
    json_object *config = status ? NULL : json_copy(c->upcycled.config ? c->upcycled.config : old);
    if (!status) update_config(c, config);
    if (!status && !json_object_equal(config, old)) c->new_config = json_object_get(config);
    json_object_put(config);
    json_object_put(old);
    return status;
}

/* Returns whether a file is copied unchanged. Weight files in any format are not, because they
 * would be stale next to the new weights. */
static bool is_copied(const char *name)
{
    static const char *const weights[] = {".safetensors", ".index.json", ".bin", ".pt",
                                          ".pth",         ".ckpt",       ".h5",  ".msgpack",
                                          ".ot",          ".onnx",       ".gguf"};
    for (size_t i = 0; i < COUNT_OF(weights); i++) {
        if (text_ends_with(name, weights[i])) return false;
    }
    return name[0] != '.' && strcmp(name, RECORD_NAME) != 0;
}

/* Adds the relative paths of the files in a folder and in its subfolder of chat templates. */
static moiety_status list_other_files(const char *folder, text_list *names, moiety_error *err)
{
    const file_path templates = path_join(folder, TEMPLATE_FOLDER);
    text_list inner = {0};
    moiety_status status = folder_list(folder, names, err);
    if (!status && path_is_folder(templates.text))
        status = folder_list(templates.text, &inner, err);
    for (size_t i = 0; !status && i < inner.count; i++)
        status = text_list_add(names, err, TEMPLATE_FOLDER "/%s", inner.items[i]);
    text_list_clear(&inner);
    return status;
}

/* A merged model has the adapter's tokenizer and generation config. */
static bool is_replaced(const conversion *c, const char *name)
{
    if (!c->merges) return tokenizer_find(&c->upcycled.tokenizer, name);
    if (is_processor_file(name)) return tokenizer_find(&c->merged.tokenizer, name);
    return is_tokenizer_file(name) || strcmp(name, GENERATION_CONFIG) == 0;
}

static moiety_status write_replaced_files(const conversion *c, const char *folder,
                                          moiety_error *err)
{
    const json_object *generation = c->merged.model.config.generation;
    const moiety_status status =
        tokenizer_write(c->merges ? &c->merged.tokenizer : &c->upcycled.tokenizer, folder, err);
    return status || !generation
               ? status
               : json_write_file(generation, path_join(folder, GENERATION_CONFIG).text, err);
}

static moiety_status copy_file(const conversion *c, const char *from, const char *into,
                               const char *name, moiety_error *err)
{
    const file_path source = path_join(from, name), copy = path_join(into, name);
    if (c->new_config && strcmp(name, "config.json") == 0)
        return json_write_file(c->new_config, copy.text, err);
    if (!is_copied(path_name(name)) || path_is_folder(source.text) || is_replaced(c, name))
        return MOIETY_OK;
    const moiety_status status = folder_make(path_parent(copy.text).text, err);
    return status ? status : file_copy(source.text, copy.text, err);
}

/* Copies the files other than tensors: those that the source's manifest lists if `listed` is true,
 * and otherwise those that it does not list. */
static moiety_status copy_other_files(const conversion *c, state_part part, const char *to,
                                      bool listed, moiety_error *err)
{
    const file_path from = part_folder(c->from.path.text, part), into = part_folder(to, part);
    text_list names = {0};
    moiety_status status = list_other_files(from.text, &names, err);
    for (size_t i = 0; !status && i < names.count; i++) {
        const char *name = names.items[i];
        const file_path inner = path_join(EMA_FOLDER, name);
        const char *key = part == PART_EMA ? inner.text : name;
        if (listed == (json_object_object_get(c->origin.record.manifest, key) != NULL))
            status = copy_file(c, from.text, into.text, name, err);
    }
    text_list_clear(&names);
    return status;
}

static moiety_status copy_files(const conversion *c, const char *to, bool listed, moiety_error *err)
{
    const moiety_status status = copy_other_files(c, PART_WEIGHTS, to, listed, err);
    return status || !c->from.has[PART_EMA] ? status
                                            : copy_other_files(c, PART_EMA, to, listed, err);
}

/* Writes the new folder. Files that the user added to the source are copied after trainer.json is
 * written, so that the manifest does not list them and pruning never deletes them. */
static moiety_status write_folder(conversion *c, const char *folder, moiety_error *err)
{
    moiety_status status =
        write_tensors(NULL, folder, c->sets, c->set_count,
                      &(write_options){.shard_bytes = c->shard_bytes}, c->manifest, err);
    if (!status) status = write_replaced_files(c, folder, err);
    if (!status) status = copy_files(c, folder, true, err);
    if (!status && c->keeps_record)
        status = record_write(&c->origin.record, c->manifest, folder, err);
    if (!status) status = copy_files(c, folder, false, err);
    return status ? status : folder_sync_tree(folder, err);
}

static moiety_status check_target(const char *to, moiety_error *err)
{
    if (text_ends_with(to, ".gguf"))
        return REFUSE(
            err,
            "'%s' is named as a GGUF file, but convert writes a Hugging Face folder; name a "
            "folder, and give that to llama.cpp's convert_hf_to_gguf.py",
            to);
    const bool plain_name =
        *path_name(to) && strcmp(path_name(to), ".") != 0 && strcmp(path_name(to), "..") != 0;
    text_list names = {0};
    const bool is_unused =
        !path_exists(to) || (path_is_folder(to) && !path_is_link(to) &&
                             folder_list(to, &names, NULL) == MOIETY_OK && names.count == 0);
    text_list_clear(&names);
    if (!plain_name || !is_unused)
        return REFUSE(err, "'%s' already exists, and convert overwrites nothing; name a new folder",
                      to);
    return refuse_inside_checkpoint(to, err);
}

/* Writes into a temporary folder next to the target, and renames it. A lock distinguishes the
 * folder of a running conversion from one that a killed conversion left. */
static moiety_status write_atomically(conversion *c, const char *to, moiety_error *err)
{
    char name[NAME_MAX + 32];
    snprintf(name, sizeof name, PARTIAL_NAME "-%s", path_name(to));
    const file_path parent = path_parent(to), work = path_join(parent.text, name),
                    staging = path_join(work.text, "new"), lock_path = path_join(work.text, "lock");
    file_lock lock = {0};
    bool busy = false;
    moiety_status status = folder_make(work.text, err);
    if (!status) status = lock_take(&lock, lock_path.text, &busy, err);
    if (busy)
        return REFUSE(err, "another conversion is writing %s; wait for it, or name another folder",
                      to);
    if (!status) status = folder_remove(staging.text, err);
    if (!status) status = write_folder(c, staging.text, err);
    if (!status) status = path_move(staging.text, to, err);
    if (!status) status = folder_sync(parent.text, err);
    /* folder_remove allocates memory and so can fail. After a success, unlink and rmdir are
     * enough. */
    unlink(lock_path.text);
    if (rmdir(work.text) != 0) folder_remove(work.text, NULL);
    lock_release(&lock);
    return status;
}

static json_object *result_to_json(const conversion *c, const char *to)
{
    json_object *parts = json_object_new_array();
    int64_t bytes = 0;
    for (state_part part = 0; part < PART_COUNT; part++) {
        if (c->from.has[part])
            json_object_array_add(parts, json_object_new_string(state_part_names(part).name));
        bytes += manifest_bytes(c->manifest, tool_input_stem(&c->from, part));
    }
    json_object *result = JSON_OBJECT({"path", json_lossy_string(to)}, {"parts", parts},
                                      {"bytes", json_object_new_int64(bytes)});
    if (c->from.is_adapter)
        json_object_object_add(result, "adapter", json_object_new_boolean(true));
    if (c->merges)
        json_object_object_add(
            result, "trained_over",
            json_object_new_string(quantization_name(c->merged.model.folder.trained_over)));
    return result;
}

moiety_status moiety_convert(char **json, const char *from, const char *to,
                             const moiety_conversion *options, moiety_progress_callback report,
                             void *user, moiety_error *err)
{
    const fenv_t caller_mode = float_mode_pin();
    const file_path target = path_trimmed(to);
    conversion c = {
        .merges = options->merge, .progress = {report, user}, .manifest = json_object_new_object()};
    moiety_status status = refuse_unexpanded(to, err);
    if (!status) status = parse_options(&c, options, err);
    if (!status) status = open_source(&c, from, options, err);
    if (!status) status = check_target(target.text, err);
    if (!status) status = verify_source(&c, err);
    if (!status && c.merges) status = adapted_model_check_base(&c.merged.model, err);
    if (!status) status = make_config(&c, err);
    if (!status) status = write_atomically(&c, target.text, err);
    json_object *out = result_to_json(&c, target.text);
    for (state_part part = 0; part < PART_COUNT; part++) tensor_cast_free(&c.parts[part]);
    upcycling_free(&c.upcycled);
    merging_free(&c.merged);
    carried_release(c.carried);
    record_free(&c.origin.record);
    json_object_put(c.manifest);
    json_object_put(c.new_config);
    status = return_json(json, out, status, err);
    float_mode_restore(&caller_mode);
    return status;
}
