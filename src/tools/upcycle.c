/* Upcycling. */
#include "tools/upcycle.h"

#include "config/config.h"
#include "tokenizer/saving.h"
#include "tools/recast.h"

#include <string.h>

/* Small enough that all experts start out nearly as likely, whatever the model's own range is. */
#define ROUTER_DEVIATION 0.02

static moiety_status check_request(const moiety_conversion *how, moiety_error *err)
{
    if (how->experts < 1 || how->experts > MAX_EXPERTS)
        return REFUSE(err, "the number of experts is %lld; use 1 to %d", (long long)how->experts,
                      MAX_EXPERTS);
    if (how->top_k < 1 || how->top_k > how->experts)
        return REFUSE(err, "top-k is %lld, and there are %lld experts; use 1 to %lld",
                      (long long)how->top_k, (long long)how->experts, (long long)how->experts);
    return MOIETY_OK;
}

static moiety_status check_source(const model_spec *spec, const char *folder, moiety_error *err)
{
    if (is_classifier(spec))
        return REFUSE(err, "%s classifies images; upcycle a llama or a mistral", folder);
    if (spec->family->count_key)
        return REFUSE(err,
                      "%s is a %s, which is a family with experts; upcycle a llama or a mistral",
                      folder, spec->family->model_type);
    if (!spec->qkv_bias && !spec->mlp_bias) return MOIETY_OK;
    return REFUSE(err,
                  "%s has %s, and a mixtral has no place for those biases, so its outputs would "
                  "differ; upcycle a model without them",
                  folder, spec->qkv_bias ? "attention_bias" : "mlp_bias");
}

/* Every key is spelled out first, since the two families have different defaults. */
static moiety_status describe_routed(upcycling *u, const model_config *dense,
                                     const moiety_conversion *how, model_spec *spec,
                                     moiety_error *err)
{
    static const char *const dropped[] = {
        "attention_bias",      "mlp_bias",    "pretraining_tp",  "is_llama_config",
        "router_jitter_noise", "num_experts", "n_routed_experts"};
    const int64_t window = u->dense.spec.attention.window;
    json_object *values = config_for_saving(dense, &u->dense.spec);
    for (size_t i = 0; i < COUNT_OF(dropped); i++) json_remove(values, dropped[i]);
    json_object_object_add(values, "model_type", json_object_new_string("mixtral"));
    json_object_object_add(values, "num_local_experts", json_object_new_int64(how->experts));
    json_object_object_add(values, "num_experts_per_tok", json_object_new_int64(how->top_k));
    json_object_object_add(values, "sliding_window", window ? json_object_new_int64(window) : NULL);
    model_config routed = {0};
    moiety_status status = config_add_copy(&routed, values, NULL, "the upcycled model", err);
    if (!status) status = config_describe(&routed, spec, NULL, err);
    if (!status) u->config = config_for_saving(&routed, spec);
    config_free(&routed);
    json_object_put(values);
    return status;
}

/* Files that cannot be read give no ids before or after, and are copied with the others. */
static moiety_status move_tokenizer(upcycling *u, const char *folder, moiety_error *err)
{
    moiety_status status = tokenizer_read(&u->tokenizer, folder, err);
    if (status) tokenizer_free(&u->tokenizer);
    if (status) return status == MOIETY_BAD_INPUT ? MOIETY_OK : status;
    status = tokenizer_move(&u->tokenizer, u->config, err);
    if (status == MOIETY_BAD_INPUT)
        error_prefix(err, "the tokenizer of %s could give a mixtral other ids", folder);
    return status;
}

static dtype common_type(const tensor_reader *r)
{
    const dtype first = r->sources[0].type;
    for (int64_t i = 0; i < r->param_table->count; i++) {
        if (r->sources[i].type != first) return DTYPE_F32;
    }
    return first == DTYPE_F64 ? DTYPE_F32 : first;
}

static stored_tensor describe(const tensor_set *set, int64_t index, tensor_name *room)
{
    const upcycling *u = set->source;
    *room = param_saved_name(&u->routed, index);
    return stored_as(room->text, u->type, saved_shape(&u->routed, index));
}

/* Into the cursor's piece. */
static moiety_status read_elements(upcycling *u, int64_t index, range elements, moiety_error *err)
{
    const param_info *entry = &u->routed.entries[index];
    if (entry->role == ROLE_ROUTER) {
        random_normals(random_key_for(u->seed, param_saved_name(&u->routed, index).text),
                       (uint64_t)elements.begin, elements.count, ROUTER_DEVIATION, u->cursor.piece);
        return MOIETY_OK;
    }
    const tensor_role role =
        entry->expert < 0 ? entry->role : ROLE_MLP_GATE + (entry->role - ROLE_EXPERT_GATE);
    return cursor_read(&u->cursor, param_table_index(&u->dense, role, entry->layer, 0), elements,
                       err);
}

static moiety_status bring(const tensor_set *set, int64_t index, range bytes, int writer, void *to,
                           moiety_error *err)
{
    (void)writer;
    upcycling *u = set->source;
    const int64_t size = (int64_t)dtype_size(u->type), count = bytes.count / size;
    moiety_status status = MOIETY_OK;
    for (int64_t done = 0; !status && done < count; done += CURSOR_PIECE) {
        const range elements = {bytes.begin / size + done, min_i64(CURSOR_PIECE, count - done)};
        status = read_elements(u, index, elements, err);
        if (!status)
            status = narrow((char *)to + done * size, u->type, u->cursor.piece, elements.count,
                            param_saved_name(&u->routed, index).text, err);
    }
    progress_add(u->progress, bytes.count);
    return status;
}

moiety_status upcycling_open(upcycling *u, const char *folder, const moiety_conversion *how,
                             dtype type, progress_counter *progress, tensor_set *set,
                             moiety_error *err)
{
    *u = (upcycling){.seed = how->seed, .progress = progress};
    model_config config = {0};
    model_spec spec;
    moiety_status status = check_request(how, err);
    if (!status) status = config_add_folder(&config, folder, err);
    if (!status) status = config_describe(&config, &spec, NULL, err);
    if (!status) status = check_source(&spec, folder, err);
    if (!status) status = param_table_init(&u->dense, &spec, err);
    if (!status) status = describe_routed(u, &config, how, &spec, err);
    if (!status) status = param_table_init(&u->routed, &spec, err);
    config_free(&config);
    if (!status) status = move_tokenizer(u, folder, err);
    if (!status) status = reader_open(&u->reader, folder, PART_WEIGHTS, &u->dense, err);
    if (!status) status = cursor_init(&u->cursor, &u->reader, err);
    if (!status)
        status = cursor_check_head(&u->cursor, (range){0, param_size(u->dense.entries)}, err);
    if (status) return status;

    u->type = type == DTYPE_OTHER ? common_type(&u->reader) : type;
    progress->total += (int64_t)count_parameters(&spec, false) * (int64_t)dtype_size(u->type);
    *set = (tensor_set){names_of(PART_WEIGHTS).stem, u->routed.count, u, describe, bring};
    return MOIETY_OK;
}

void upcycling_free(upcycling *u)
{
    cursor_free(&u->cursor);
    reader_close(&u->reader);
    param_table_free(&u->dense);
    param_table_free(&u->routed);
    tokenizer_free(&u->tokenizer);
    json_object_put(u->config);
}
