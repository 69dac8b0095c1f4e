/* Building a run's parameter table, with the stored dtypes of its frozen tensors. */
#include "train/params.h"

#include "optim/expert_bias.h"
#include "train/lora_inputs.h"
#include "train/settings.h"

static moiety_status check_bias_balancing(const moiety_run *run, const param_table *params,
                                          moiety_error *err)
{
    const family *f = params->spec.family;
    if (run->router.balance != BALANCE_BIAS || has_expert_bias_to_update(params)) return MOIETY_OK;
    error_set(err, "%s: router.balance is bias, but ", run_key_location(run, "router.balance"));
    if (f->moe.deepseek_router && has_adapters(params))
        error_append(err, "LoRA freezes the selection bias; add e_score_correction_bias to "
                          "lora.also_train, or use layer");
    else if (f->moe.deepseek_router)
        error_append(err, "the model has no selection bias that is not frozen; match fewer tensors "
                          "in model.freeze, or use layer");
    else
        error_append(err, "a %s checkpoint has no place for a selection bias; use layer%s",
                     f->model_type,
                     f->task == TASK_LANGUAGE_MODEL ? ", or the model_type glm4_moe" : "");
    return MOIETY_BAD_INPUT;
}

/* A random base is drawn in the dtype that its config names, as if it had been saved in that. */
static void set_random_base_type(param_table *params, const model_config *config)
{
    const json_object *name = json_object_object_get(
        config->values, json_has(config->values, "dtype") ? "dtype" : "torch_dtype");
    if (!json_as_string(name) || strcmp(json_as_string(name), dtype_torch_name(DTYPE_BF16)) != 0)
        return;
    for (int64_t i = 0; i < params->base_count; i++)
        param_set_stored_type(&params->entries[i], DTYPE_BF16);
}

moiety_status run_params_init(param_table *params, const moiety_run *run, const run_inputs *in,
                              moiety_error *err)
{
    moiety_status status = param_table_init(params, &in->spec, err);
    if (status) return status;
    params->sequence_length = sequence_length(run, &in->spec);
    status = run_uses_lora(run, in)
                 ? lora_add_to_table(params, run, in, err)
                 : run_prefix_error(run, FREEZE_KEY,
                                    param_table_freeze(params, &run->model.freeze, err), err);
    if (!status)
        status = run_prefix_error(
            run, QUANTIZE_KEY, param_table_quantize(params, run_quantized_type(run, in), err), err);
    if (!status && has_adapters(params) && in->random_init)
        set_random_base_type(params, &in->config);
    return status ? status : check_bias_balancing(run, params, err);
}

static bool has_frozen(const param_table *params)
{
    for (int64_t i = 0; i < params->count; i++) {
        if (params->entries[i].frozen) return true;
    }
    return false;
}

moiety_status run_params_open_initial(tensor_reader *reader, const param_table *params,
                                      const run_inputs *in, moiety_error *err)
{
    return in->copied_model
               ? reader_open_initial_buffer(reader, in->copied_model->parts, params, err)
               : reader_open_initial(reader, &in->initial_headers, in->model_folder.text,
                                     in->base_vocab, params, err);
}

/* Reads the frozen tensors' dtypes from `checkpoint` or, if that is NULL, from the initial
 * weights. */
static moiety_status read_dtypes(param_table *params, const run_inputs *in, const char *checkpoint)
{
    tensor_reader reader;
    moiety_error ignored;
    const moiety_status status =
        checkpoint ? reader_open_shared(&reader, &in->checkpoint_headers, checkpoint, PART_WEIGHTS,
                                        params, &ignored)
                   : run_params_open_initial(&reader, params, in, &ignored);
    if (!status) reader_keep_stored_types(&reader, params);
    reader_close(&reader);
    return status;
}

/* A failure leaves the checkpoint's dtypes. Loading reports its cause. */
static moiety_status keep_prequantized_types(param_table *params, const run_inputs *in,
                                             const char *checkpoint)
{
    tensor_reader initial, saved = {0};
    moiety_error ignored;
    moiety_status status = run_params_open_initial(&initial, params, in, &ignored);
    if (!status)
        status = reader_open_shared(&saved, &in->checkpoint_headers, checkpoint, PART_WEIGHTS,
                                    params, &ignored);
    if (!status)
        status = reader_keep_prequantized_types(&initial, &saved, params, in->world, &ignored);
    reader_close(&initial);
    reader_close(&saved);
    return status == MOIETY_NO_MEMORY ? status : MOIETY_OK;
}

/* `plan` needs only config.json. Published checkpoints have bf16 where they are not quantized. */
static void assume_published_types(param_table *params, dtype quantized)
{
    for (param_info *p = params->entries; p < params->entries + params->base_count; p++) {
        const projection_kind kind = p->decl->projection;
        const bool is_quantized =
            kind == PROJECTION_EXPERTS ||
            (quantized == DTYPE_FP8 && (kind == PROJECTION_ATTENTION || kind == PROJECTION_MLP));
        param_set_stored_type(p, is_quantized ? quantized : DTYPE_BF16);
    }
}

moiety_status run_params_read_dtypes(param_table *params, const run_inputs *in,
                                     const char *checkpoint, moiety_error *err)
{
    if (!has_frozen(params) || (has_adapters(params) && in->random_init)) return MOIETY_OK;
    if (has_adapters(params)) checkpoint = NULL;
    for (int64_t i = 0; i < params->count; i++)
        param_set_stored_type(&params->entries[i], DTYPE_F32);
    moiety_status status = checkpoint ? read_dtypes(params, in, checkpoint) : MOIETY_BAD_INPUT;
    const bool is_prequantized =
        in->has_initial_weights && dtype_is_quantized(in->stored_quantization);
    if (!status && is_prequantized) status = keep_prequantized_types(params, in, checkpoint);
    if (status && status != MOIETY_NO_MEMORY && in->has_initial_weights)
        status = read_dtypes(params, in, NULL);
    if (status && is_prequantized && !in->copied_model)
        assume_published_types(params, in->stored_quantization);
    return status == MOIETY_NO_MEMORY ? FAIL_MEMORY(err) : MOIETY_OK;
}

moiety_status run_params_agree_on_dtypes(param_table *params, moiety_comm *world, moiety_error *err)
{
    enum { CHUNK = 1024 };
    if (!world || !has_frozen(params)) return MOIETY_OK;
    for (int64_t first = 0; first < params->count; first += CHUNK) {
        param_info *entries = params->entries + first;
        const int64_t count = min_i64(CHUNK, params->count - first);
        int64_t votes[CHUNK][DTYPE_OTHER] = {0};
        for (int64_t i = 0; i < count; i++) {
            votes[i][entries[i].saved_type] = 1;
            if (dtype_is_prequantized(entries[i].type)) votes[i][entries[i].type] = 1;
        }
        comm_sum(world, votes, (size_t)count * sizeof *votes,
                 "the comparison of the frozen weights' dtypes");
        for (int64_t i = 0; i < count; i++) {
            if (votes[i][entries[i].saved_type] != moiety_comm_size(world))
                param_set_stored_type(&entries[i], DTYPE_F32);
            if (dtype_is_prequantized(entries[i].type) &&
                votes[i][entries[i].type] != moiety_comm_size(world))
                param_set_stored_type(&entries[i], entries[i].saved_type);
        }
    }
    return comm_status(world, err);
}

double least_state_bytes(const moiety_run *run, const run_inputs *in)
{
    const optimizer_settings settings = optimizer_settings_of(run);
    const dtype quantized = narrower_type(run_quantized_type(run, in), in->stored_quantization);
    return count_parameters(&in->spec, false) *
           (run->model.freeze.count || run_uses_lora(run, in)
                ? dtype_bytes_each(narrower_type(quantized, DTYPE_BF16))
                : optimizer_bytes_per_parameter(&settings, mode_of(run)));
}
