/* Writing and loading one checkpoint folder. */
#include "checkpoint/checkpoint.h"

#include "base/folder.h"
#include "checkpoint/adapter_config.h"
#include "checkpoint/adapter_tensors.h"
#include "checkpoint/reader.h"

#include <stdlib.h>
#include <string.h>

json_object *state_config(const run_state *state)
{
    return config_for_saving(state->config, &state->parts[PART_WEIGHTS]->plan->params->spec);
}

moiety_status state_copy_config(model_config *to, const run_state *state, const char *source,
                                moiety_error *err)
{
    json_object *config = state_config(state);
    const moiety_status status =
        config_add_copy(to, config, state->config->generation, source, err);
    json_object_put(config);
    return status;
}

/* Presents a flat buffer to the writer as a tensor_set. */
typedef struct {
    const flat_buffer *buffer;
    int64_t *entries; /* the first parameter table entry of each saved tensor */
} saved_buffer;

static stored_tensor describe(const tensor_set *set, int64_t index, tensor_name *name)
{
    const saved_buffer *s = set->source;
    const param_table *params = s->buffer->plan->params;
    const int64_t entry = s->entries[index];
    *name = param_saved_name(params, entry);
    return saved_tensor(params, entry, name->text, params->entries[entry].saved_type);
}

/* A frozen vector was widened from its saved dtype, and a quantized matrix is saved in a type that
 * holds its values. So the conversion is exact. */
static moiety_status gather(const tensor_set *set, int64_t index, range bytes, int rank, void *to,
                            moiety_error *err)
{
    (void)err;
    const saved_buffer *s = set->source;
    const int64_t entry = s->entries[index];
    const dtype type = s->buffer->plan->params->entries[entry].saved_type;
    flat_buffer_gather_as(s->buffer, entry, elements_in(bytes, type), type, rank, to);
    return MOIETY_OK;
}

static range sent_bytes(const tensor_set *set, int64_t index, int rank)
{
    const saved_buffer *s = set->source;
    const param_table *params = s->buffer->plan->params;
    const int64_t entry = s->entries[index];
    return bytes_of(flat_buffer_sent_to(s->buffer, params_saved_with(params, entry), rank),
                    params->entries[entry].saved_type);
}

static void add_tensors(tensor_set *set, saved_buffer *s, bool frozen, bool fp32)
{
    const param_table *params = s->buffer->plan->params;
    for (int64_t i = 0; i < params->count; i = range_end(params_saved_with(params, i))) {
        const param_info *p = &params->entries[i];
        if (p->frozen == frozen && (p->saved_type == DTYPE_F32) == fp32 &&
            flat_buffer_has(s->buffer, i))
            s->entries[set->count++] = i;
    }
}

/* Frozen fp32 tensors precede frozen 16-bit tensors, so that every tensor is aligned. */
static tensor_set as_tensor_set(saved_buffer *s, state_part part)
{
    tensor_set set = {.stem = state_part_names(part).stem,
                      .source = s,
                      .describe = describe,
                      .gather = gather,
                      .sent_bytes = sent_bytes};
    add_tensors(&set, s, true, true);
    add_tensors(&set, s, true, false);
    set.frozen_count = set.count;
    add_tensors(&set, s, false, true);
    return set;
}

/* PEFT reads only an adapter that is in one file. */
static moiety_status write_adapter(const char *folder, const run_state *state,
                                   write_options options, json_object *manifest, moiety_error *err)
{
    const mesh *m = &state->parts[PART_WEIGHTS]->plan->mesh;
    adapter_tensors sources[PART_COUNT] = {0};
    tensor_set sets[PART_COUNT];
    int count = 0;
    moiety_status status = MOIETY_OK;
    for (state_part part = 0; !status && part < PART_COUNT; part++) {
        if (state->parts[part])
            status = adapter_tensors_as_set(&sources[part], state->parts[part], part,
                                            &sets[count++], err);
    }
    status = moiety_comm_agree(m->world, status, err);
    options.shard_bytes = INT64_MAX;
    if (!status) status = write_tensors(m->world, folder, sets, count, &options, manifest, err);
    for (state_part part = 0; part < PART_COUNT; part++) adapter_tensors_free(&sources[part]);
    return status ? status : mesh_agree_on_devices(m, err);
}

moiety_status checkpoint_write_tensors(const char *folder, const run_state *state,
                                       const write_options *options, json_object *manifest,
                                       moiety_error *err)
{
    const shard_plan *p = state->parts[PART_WEIGHTS]->plan;
    if (has_adapters(p->params)) return write_adapter(folder, state, *options, manifest, err);
    int64_t *entries = malloc((size_t)(PART_COUNT * p->params->count) * sizeof *entries);
    saved_buffer buffers[PART_COUNT];
    carrying_set carrying[PART_COUNT];
    tensor_set sets[PART_COUNT];
    int count = 0;
    for (state_part part = 0; entries && part < PART_COUNT; part++) {
        buffers[part] = (saved_buffer){state->parts[part], entries + part * p->params->count};
        if (state->parts[part]) sets[count++] = as_tensor_set(&buffers[part], part);
        if (state->parts[part] && part_is_model(part))
            carried_prepend(&sets[count - 1], &carrying[part], state->carried, p->mesh.rank);
    }
    moiety_status status =
        moiety_comm_agree(p->mesh.world, entries ? MOIETY_OK : FAIL_MEMORY(err), err);
    if (!status) status = write_tensors(p->mesh.world, folder, sets, count, options, manifest, err);
    if (!status) carried_follow_links(state->carried, folder);
    free(entries);
    return status ? status : mesh_agree_on_devices(&p->mesh, err);
}

/* Writes the configs and the tokenizer, which transformers needs next to the weights. */
static moiety_status write_configs_and_tokenizer(const char *folder, const run_state *state,
                                                 moiety_error *err)
{
    const param_table *params = state->parts[PART_WEIGHTS]->plan->params;
    json_object *config = state_config(state);
    moiety_status status =
        has_adapters(params) ? adapter_config_write(folder, params, state->base, err)
                             : json_write_file(config, path_join(folder, "config.json").text, err);
    json_object_put(config);
    if (!status && state->config->generation)
        status = json_write_file(state->config->generation,
                                 path_join(folder, GENERATION_CONFIG).text, err);
    return status ? status : tokenizer_write(state->tokenizer, folder, err);
}

moiety_status checkpoint_write_metadata(const char *folder, const run_state *state,
                                        json_object *manifest, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (state_part part = 0; !status && part < PART_COUNT; part++) {
        if (state->parts[part] && part_is_model(part))
            status = write_configs_and_tokenizer(part_folder(folder, part).text, state, err);
    }
    if (!status) status = record_write(&state->record, manifest, folder, err);
    return status ? status : folder_sync_tree(folder, err);
}

static moiety_status verify_checksums(const tensor_reader *r, const char *folder,
                                      const json_object *manifest, moiety_comm *world,
                                      moiety_error *err)
{
    comm_sum(world, r->checksums, r->files.count * sizeof *r->checksums,
             "the verification of a checkpoint's files");
    const size_t prefix_length = strlen(path_join(folder, "").text);
    moiety_status status = comm_status(world, err);
    for (size_t i = 0; !status && i < r->files.count; i++)
        status = manifest_compare(manifest, folder, r->files.items[i] + prefix_length,
                                  r->checksums[i], err);
    return status;
}

/* Handles files that the reader rejected. They are most likely damaged, so this function verifies
 * their checksums. If those match, `err` keeps the reader's message. */
static moiety_status check_rejected_files(const char *folder, json_object *manifest,
                                          verification options, moiety_comm *world,
                                          moiety_error *err)
{
    moiety_error damage;
    const moiety_status status =
        moiety_comm_agree(world, manifest_verify(manifest, folder, options, &damage), &damage);
    return status ? FAIL(err, status, "%s", damage.message) : MOIETY_BAD_INPUT;
}

/* An adapter's file has copies and interleaved tensors, so it is verified before it is read. */
static moiety_status load_adapter(const char *folder, const checkpoint_record *record,
                                  const shared_headers *headers, state_part part,
                                  const flat_buffer *into, moiety_error *err)
{
    moiety_comm *world = into->plan->mesh.world;
    const verification options = {part_stem(part, true), .world = world};
    moiety_status status =
        moiety_comm_agree(world, manifest_verify(record->manifest, folder, options, err), err);
    if (status) return status;
    tensor_reader reader;
    status = reader_open_shared(&reader, headers, folder, part, into->plan->params, err);
    if (!status) status = reader_load(&reader, into, err);
    reader_close(&reader);
    return moiety_comm_agree(world, status, err);
}

static moiety_status load_and_verify(const char *folder, const checkpoint_record *record,
                                     const shared_headers *headers, state_part part,
                                     const flat_buffer *into, moiety_error *err)
{
    moiety_comm *world = into->plan->mesh.world;
    const char *stem = state_part_names(part).stem;
    tensor_reader reader;
    moiety_status status =
        reader_open_shared(&reader, headers, folder, part, into->plan->params, err);
    if (!status) status = reader_start_checksums(&reader, world, err);
    if (!status) status = reader_load(&reader, into, err);
    if (!status && part_is_model(part))
        status = carried_add_checksums(&reader, headers, folder, stem, world, err);
    status = moiety_comm_agree(world, status, err);
    if (!status)
        status = verify_checksums(&reader, folder, record->manifest, world, err);
    else if (status == MOIETY_BAD_INPUT)
        status = check_rejected_files(folder, record->manifest,
                                      (verification){stem, .world = world}, world, err);
    reader_close(&reader);
    return status;
}

moiety_status checkpoint_load(const char *folder, const checkpoint_record *record,
                              const shared_headers *of_weights, state_part part,
                              const flat_buffer *into, moiety_error *err)
{
    const bool is_adapter = has_adapters(into->plan->params);
    const tensor_set_place place = {folder, part_stem(part, is_adapter)};
    shared_headers of_part = {0};
    const shared_headers *headers = part == PART_WEIGHTS ? of_weights : &of_part;
    moiety_status status = part == PART_WEIGHTS
                               ? MOIETY_OK
                               : headers_share(&of_part, place, into->plan->mesh.world, err);
    if (!status)
        status = is_adapter ? load_adapter(folder, record, headers, part, into, err)
                            : load_and_verify(folder, record, headers, part, into, err);
    headers_free(&of_part);
    return status;
}
