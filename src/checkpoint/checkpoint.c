/* Writing and loading one checkpoint folder. */
#include "checkpoint/checkpoint.h"

#include "base/folder.h"
#include "checkpoint/reader.h"
#include "checkpoint/writer.h"

#include <stdlib.h>
#include <string.h>

json_object *state_config(const run_state *state)
{
    return config_for_saving(state->config,
                             &state->parts[PART_WEIGHTS]->shard_plan->param_table->spec);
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

/* A store as a set for the writer. */
typedef struct {
    const flat_buffer *flat_buffer;
    int64_t *firsts; /* the first entry of each saved tensor */
} saved_store;

static stored_tensor describe(const tensor_set *set, int64_t index, tensor_name *room)
{
    const saved_store *s = set->source;
    const param_table *c = s->flat_buffer->shard_plan->param_table;
    *room = param_saved_name(c, s->firsts[index]);
    return stored_as(room->text, DTYPE_F32, saved_shape(c, s->firsts[index]));
}

static moiety_status bring(const tensor_set *set, int64_t index, range bytes, int writer, void *to,
                           moiety_error *err)
{
    (void)err;
    const saved_store *s = set->source;
    const int64_t each = sizeof(float);
    flat_buffer_gather_to(s->flat_buffer, s->firsts[index],
                          (range){bytes.begin / each, bytes.count / each}, writer, to);
    return MOIETY_OK;
}

static tensor_set set_of(saved_store *s, state_part part)
{
    tensor_set set = {names_of(part).stem, 0, s, describe, bring};
    const param_table *c = s->flat_buffer->shard_plan->param_table;
    for (int64_t i = 0; i < c->count; i = range_end(params_saved_with(c, i))) {
        if (flat_buffer_has(s->flat_buffer, i)) s->firsts[set.count++] = i;
    }
    return set;
}

moiety_status checkpoint_write_tensors(const char *folder, const run_state *state,
                                       json_object *manifest, snapshot *later, moiety_error *err)
{
    const shard_plan *p = state->parts[PART_WEIGHTS]->shard_plan;
    int64_t *firsts = malloc((size_t)(PART_COUNT * p->param_table->count) * sizeof *firsts);
    saved_store stores[PART_COUNT];
    tensor_set sets[PART_COUNT];
    int count = 0;
    for (state_part part = 0; firsts && part < PART_COUNT; part++) {
        stores[part] = (saved_store){state->parts[part], firsts + part * p->param_table->count};
        if (state->parts[part]) sets[count++] = set_of(&stores[part], part);
    }
    moiety_status status =
        moiety_comm_agree(p->mesh.world, firsts ? MOIETY_OK : FAIL_MEMORY(err), err);
    if (!status)
        status = write_tensors(p->mesh.world, folder, sets, count, USUAL_FILE_BYTES, manifest,
                               later, err);
    free(firsts);
    return status ? status : mesh_agree_on_devices(&p->mesh, err);
}

/* What makes a folder of weights one that transformers opens. */
static moiety_status write_surroundings(const char *folder, const run_state *state,
                                        moiety_error *err)
{
    json_object *config = state_config(state);
    moiety_status status = json_write_file(config, path_join(folder, "config.json").text, err);
    json_object_put(config);
    if (!status && state->config->generation)
        status = json_write_file(state->config->generation,
                                 path_join(folder, GENERATION_CONFIG).text, err);
    return status ? status : tokenizer_write(state->tokenizer, folder, err);
}

moiety_status checkpoint_complete(const char *folder, const run_state *state, json_object *manifest,
                                  moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (state_part part = 0; !status && part < PART_COUNT; part++) {
        if (state->parts[part] && part_is_model(part))
            status = write_surroundings(part_folder(folder, part).text, state, err);
    }
    if (!status) status = record_write(&state->record, manifest, folder, err);
    return status ? status : folder_sync_tree(folder, err);
}

static moiety_status compare_sums(const tensor_reader *r, const char *folder,
                                  const json_object *manifest, moiety_comm *world,
                                  moiety_error *err)
{
    comm_sum(world, r->sums, r->files.count * sizeof *r->sums, "the check of a checkpoint's files");
    const size_t skipped = strlen(path_join(folder, "").text);
    moiety_status status = comm_status(world, err);
    for (size_t i = 0; !status && i < r->files.count; i++)
        status = manifest_compare(manifest, folder, r->files.items[i] + skipped, r->sums[i], err);
    return status;
}

/* Files that make no sense as this model's are most likely damaged. If they are not, the refusal
 * stands. */
static moiety_status explain_refusal(const char *folder, json_object *manifest, verification how,
                                     moiety_comm *world, moiety_error *err)
{
    moiety_error damage;
    const moiety_status status =
        moiety_comm_agree(world, manifest_verify(manifest, folder, how, &damage), &damage);
    return status ? FAIL(err, status, "%s", damage.message) : MOIETY_BAD_INPUT;
}

moiety_status checkpoint_load(const char *folder, const checkpoint_record *record, state_part part,
                              const flat_buffer *into, moiety_error *err)
{
    moiety_comm *world = into->shard_plan->mesh.world;
    const char *stem = names_of(part).stem;
    tensor_reader reader;
    moiety_status status = reader_open(&reader, folder, part, into->shard_plan->param_table, err);
    if (!status) status = reader_start_sums(&reader, moiety_comm_rank(world) == 0, err);
    if (!status) status = reader_load(&reader, into, err);
    status = moiety_comm_agree(world, status, err);
    if (!status)
        status = compare_sums(&reader, folder, record->manifest, world, err);
    else if (status == MOIETY_BAD_INPUT)
        status = explain_refusal(folder, record->manifest, (verification){stem, .world = world},
                                 world, err);
    reader_close(&reader);
    return status;
}
