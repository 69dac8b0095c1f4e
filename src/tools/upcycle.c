/* Producing an upcycled model's tensors from the dense model's, one chunk at a time as they are
 * written. */
#include "tools/upcycle.h"

#include "config/upcycled.h"
#include "tokenizer/saving.h"
#include "tools/tensor_cast.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The standard deviation of the new router weights. It is small enough that routing starts out
 * nearly uniform, and does not depend on the model's initializer_range. */
#define ROUTER_INIT_STD 0.02

static moiety_status check_options(const moiety_conversion *options, moiety_error *err)
{
    if (options->experts < 1 || options->experts > MAX_EXPERTS)
        return REFUSE(err, "the number of experts is %lld; use 1 to %d",
                      (long long)options->experts, MAX_EXPERTS);
    if (options->top_k < 1 || options->top_k > options->experts)
        return REFUSE(err, "top-k is %lld, and there are %lld experts; use 1 to %lld",
                      (long long)options->top_k, (long long)options->experts,
                      (long long)options->experts);
    return MOIETY_OK;
}

/* Adapts the tokenizer's files to the new family. If they cannot be parsed, there are no token ids
 * to preserve, and convert copies them unchanged. */
static moiety_status adapt_tokenizer(upcycling *u, const char *folder, moiety_error *err)
{
    moiety_status status = tokenizer_read(&u->tokenizer, folder, err);
    if (status) tokenizer_free(&u->tokenizer);
    if (status) return status == MOIETY_BAD_INPUT ? MOIETY_OK : status;
    status = tokenizer_adapt_to_model(&u->tokenizer, u->config, err);
    if (status == MOIETY_BAD_INPUT)
        error_prefix(err, "the tokenizer of %s could give a %s other ids", folder,
                     u->moe.spec.family->model_type);
    return status;
}

static dtype common_type(const tensor_reader *r)
{
    const dtype first = r->sources[0].type;
    for (int64_t i = 0; i < r->params->count; i++) {
        if (r->sources[i].type != first) return DTYPE_F32;
    }
    return first == DTYPE_F64 || dtype_is_quantized(first) ? DTYPE_F32 : first;
}

static stored_tensor describe(const tensor_set *set, int64_t index, tensor_name *name)
{
    const upcycling *u = set->source;
    *name = param_saved_name(&u->moe, u->entries[index]);
    return saved_tensor(&u->moe, u->entries[index], name->text, u->type);
}

/* Reads elements of one entry of the MoE model into the cursor's chunk.
 *
 * A family that requires a shared expert gets one more copy of the MLP, with a zero down
 * projection. That expert adds nothing to the output at first, but still gets a gradient. */
static moiety_status read_elements(upcycling *u, int64_t index, range elements, moiety_error *err)
{
    const param_info *p = &u->moe.entries[index];
    tensor_name name = param_declared_name(p);
    if (strcmp(name.text, "mlp.gate.weight") == 0) {
        random_normals(random_key_for(u->seed, param_saved_name(&u->moe, index).text),
                       (uint64_t)elements.begin, elements.count, ROUTER_INIT_STD, u->cursor.chunk);
        return MOIETY_OK;
    }
    if (strcmp(name.text, "mlp.shared_expert.down_proj.weight") == 0 ||
        strcmp(name.text, "mlp.shared_expert_gate.weight") == 0) {
        memset(u->cursor.chunk, 0, (size_t)elements.count * sizeof(float));
        return MOIETY_OK;
    }
    if (p->decl->experts || strcmp(p->decl->prefix, "mlp.shared_expert.") == 0)
        snprintf(name.text, sizeof name.text, "mlp.%s%s", p->decl->names[p->part], p->decl->suffix);
    return cursor_read(&u->cursor, param_find(&u->dense, p->decl->module, name.text), elements,
                       err);
}

static moiety_status gather(const tensor_set *set, int64_t index, range bytes, int rank, void *to,
                            moiety_error *err)
{
    (void)rank;
    upcycling *u = set->source;
    const int64_t first = u->entries[index], entry_size = param_size(&u->moe.entries[first]);
    const range wanted = elements_in(bytes, u->type);
    const int64_t size = (int64_t)dtype_size(u->type), count = wanted.count;
    moiety_status status = MOIETY_OK;
    for (int64_t done = 0; !status && done < count;) {
        const int64_t at = wanted.begin + done, offset = at % entry_size;
        const range elements = {offset,
                                min_i64(min_i64(CURSOR_CHUNK, count - done), entry_size - offset)};
        status = read_elements(u, first + at / entry_size, elements, err);
        if (!status)
            status = cast_floats((char *)to + done * size, u->type, u->cursor.chunk, elements.count,
                                 param_saved_name(&u->moe, first).text, err);
        done += elements.count;
    }
    progress_add(u->progress, bytes.count);
    return status;
}

static moiety_status describe_models(upcycling *u, const char *folder,
                                     const moiety_conversion *options, moiety_error *err)
{
    model_config config = {0};
    model_spec spec;
    moiety_status status = config_add_folder(&config, folder, err);
    if (!status) status = config_describe(&config, &spec, NULL, err);
    if (!status) status = param_table_init(&u->dense, &spec, err);
    if (!status)
        status = config_upcycle(&u->config, &spec, &config, &u->dense.spec, options->experts,
                                options->top_k, folder, err);
    config_free(&config);
    return status ? status : param_table_init(&u->moe, &spec, err);
}

moiety_status upcycling_open(upcycling *u, const char *folder, const moiety_conversion *options,
                             dtype type, progress_counter *progress, tensor_set *set,
                             moiety_error *err)
{
    *u = (upcycling){.seed = options->seed, .progress = progress};
    moiety_status status = check_options(options, err);
    if (!status) status = describe_models(u, folder, options, err);
    if (!status) status = adapt_tokenizer(u, folder, err);
    if (!status) status = reader_open(&u->reader, folder, PART_WEIGHTS, &u->dense, err);
    if (!status) status = cursor_init(&u->cursor, &u->reader, err);
    if (!status && u->dense.tied_embedding >= 0)
        status = cursor_check_head(&u->cursor,
                                   (range){0, saved_size(&u->dense, u->dense.tied_embedding)}, err);
    if (status) return status;
    u->entries = malloc((size_t)u->moe.count * sizeof *u->entries);
    if (!u->entries) return FAIL_MEMORY(err);

    u->type = type == DTYPE_OTHER ? common_type(&u->reader) : type;
    progress->total +=
        (int64_t)count_parameters(&u->moe.spec, false) * (int64_t)dtype_size(u->type);
    *set = (tensor_set){.stem = state_part_names(PART_WEIGHTS).stem,
                        .source = u,
                        .describe = describe,
                        .gather = gather};
    for (int64_t i = 0; i < u->moe.count; i = range_end(params_saved_with(&u->moe, i)))
        u->entries[set->count++] = i;
    return MOIETY_OK;
}

void upcycling_free(upcycling *u)
{
    cursor_free(&u->cursor);
    reader_close(&u->reader);
    param_table_free(&u->dense);
    param_table_free(&u->moe);
    free(u->entries);
    tokenizer_free(&u->tokenizer);
    json_object_put(u->config);
}
