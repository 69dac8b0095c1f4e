/* Choosing a run's adapters, and checking its keys against them. */
#include "train/lora_inputs.h"

#include "base/checksum.h"
#include "checkpoint/adapter_reader.h"
#include "model/lora.h"

#include <stdio.h>

static bool copy_has_adapters(const run_inputs *in)
{
    return in->copied_model && has_adapters(&in->copied_model->params);
}

static bool continues_adapter(const run_inputs *in)
{
    return in->adapter.config || copy_has_adapters(in);
}

static const char *adapter_name(const run_inputs *in)
{
    return in->copied_model ? in->copied_model->name.text : in->adapter.folder.text;
}

bool run_uses_lora(const moiety_run *run, const run_inputs *in)
{
    return run->lora.rank > 0 || continues_adapter(in);
}

dtype run_quantized_type(const moiety_run *run, const run_inputs *in)
{
    static const dtype choices[] = {
        [QUANTIZE_NONE] = DTYPE_F32, [QUANTIZE_Q8_0] = DTYPE_Q8_0, [QUANTIZE_NF4] = DTYPE_NF4};
    if (run_has_key(run, QUANTIZE_KEY)) return choices[run->model.quantize];
    return copy_has_adapters(in) ? in->copied_model->params.quantized_type
                                 : in->adapter.trained_over;
}

static moiety_status refuse_key(const moiety_run *run, const char *key, const char *problem,
                                moiety_error *err)
{
    return REFUSE(err, "%s: %s %s", run_key_location(run, key), key, problem);
}

moiety_status lora_check_keys(const moiety_run *run, const run_inputs *in, moiety_error *err)
{
    if (run->model.base && !in->adapter.config)
        return refuse_key(run, "model.base",
                          "names the base of an adapter, but model.from is no adapter; leave it "
                          "out, and name the model in model.from",
                          err);
    if (run->lora.dropout != 0)
        return refuse_key(run, "lora.dropout", "is not 0, but moiety has no LoRA dropout; use 0",
                          err);
    if (!run_uses_lora(run, in)) {
        static const char *const keys[] = {"lora.alpha", "lora.expert_rank", "lora.targets",
                                           "lora.also_train"};
        for (size_t i = 0; i < COUNT_OF(keys) && !run_has_key(run, "lora.rank"); i++) {
            if (run_has_key(run, keys[i]))
                return refuse_key(run, keys[i],
                                  "is set, but LoRA is off; add lora.rank, such as `rank: 16`",
                                  err);
        }
        return MOIETY_OK;
    }
    if (run_has_key(run, "lora.rank") && run->lora.rank == 0)
        return refuse_key(run, "lora.rank",
                          "is 0, but the model has an adapter; leave it out to train the adapter, "
                          "or first run `moiety convert --merge` to train the whole model",
                          err);
    if (run->model.freeze.count)
        return refuse_key(run, FREEZE_KEY,
                          "is set, but LoRA freezes the whole base already; leave it out, and "
                          "name what should train in full in lora.also_train",
                          err);
    const dtype held = in->copied_model ? in->copied_model->params.quantized_type : DTYPE_F32;
    if (copy_has_adapters(in) && held != DTYPE_F32 && held != run_quantized_type(run, in))
        return refuse_key(run, QUANTIZE_KEY,
                          "differs from the type in which the copied model holds its experts; "
                          "leave it out, or load the model with that quantization",
                          err);
    if (!in->adapter_is_initial || run_has_key(run, "lora.dropout")) return MOIETY_OK;
    return adapter_check_training(&in->adapter, err);
}

moiety_status lora_identify_base(run_inputs *in, const moiety_run *run, moiety_error *err)
{
    if (in->spec.family->task != TASK_LANGUAGE_MODEL)
        return refuse_key(run, "lora.rank", "is for language models; use model.freeze", err);
    const short_text config = base_config_checksum(&in->spec);
    if (!in->random_init && strcmp(config.text, in->unedited_config.text) != 0)
        return REFUSE(
            err,
            "%s: model.config changes the model, which a LoRA checkpoint cannot record, "
            "since it only names its base; leave it out, or first save the changed model "
            "with the overrides lora.rank=0 model.quantize=none 'model.freeze=[\"*layers*\"]' "
            "train.steps=0 output.dir=NEW, and then start from NEW",
            run->path);
    const moiety_model *copy = in->copied_model;
    if (continues_adapter(in)) {
        in->base = copy ? copy->base : in->adapter.base;
        return MOIETY_OK;
    }
    in->base = (base_identity){.config = config};
    if (in->random_init) in->base.weights = (short_text){RANDOM_WEIGHTS};
    /* A quantized copy no longer has the values of the folder that it was loaded from. */
    if (copy && copy->params.quantized_type == DTYPE_F32) {
        in->base = copy->base;
        in->base.config = config;
    }
    if (!copy && !in->random_init) base_set_name(&in->base, run->model.from, in->model_folder.text);
    return MOIETY_OK;
}

static moiety_status choose_by_keys(param_table *params, const moiety_run *run, moiety_error *err)
{
    lora_settings settings = run->lora;
    settings.rank = max_i64(settings.rank, 1);
    const char *key;
    const moiety_status status = lora_choose(params, &settings, &key, err);
    return run_prefix_error(run, key, status, err);
}

/* Returns the first key that is set and that the adapter of a matrix's part contradicts, or NULL.
 */
static const char *contradicted_key(const moiety_run *run, const param_decl *matrix,
                                    const lora_pair *has, const lora_pair *asked,
                                    const lora_pair *dense)
{
    const lora_settings *s = &run->lora;
    if (s->targets.count && !has != !asked) return "lora.targets";
    if (!has) return NULL;
    if (matrix->experts && s->expert_rank && has->rank != s->expert_rank) return "lora.expert_rank";
    const bool follows_rank = !matrix->experts || (!dense && !s->expert_rank);
    if (follows_rank && s->rank && has->rank != s->rank) return "lora.rank";
    const double rank = (double)(s->rank ? s->rank : dense ? dense->rank : has->rank);
    const bool has_scale = (float)(has->alpha / (double)has->rank) == (float)(s->alpha / rank);
    return s->alpha != 0 && !has_scale ? "lora.alpha" : NULL;
}

/* An existing adapter keeps its shape, so the keys that are set must describe it. */
static moiety_status check_keys_agree(const param_table *params, const moiety_run *run,
                                      const run_inputs *in, moiety_error *err)
{
    param_table asked;
    moiety_status status = param_table_init(&asked, &params->spec, err);
    if (!status) status = choose_by_keys(&asked, run, err);
    const lora_pair *dense = lora_first_pair(params, false);
    for (int64_t i = 0; !status && i < params->base_count; i++) {
        const param_info *p = &params->entries[i];
        const lora_pair *has = lora_pair_of(p->decl, p->part);
        const char *key = contradicted_key(run, p->decl, has,
                                           lora_pair_of(asked.entries[i].decl, p->part), dense);
        if (run->lora.also_train.count && p->decl->group != GROUP_BUFFER &&
            p->frozen != asked.entries[i].frozen)
            key = "lora.also_train";
        if (!key) continue;
        error_set(err, "%s: %s does not fit the adapter %s, in which %s ",
                  run_key_location(run, key), key, adapter_name(in),
                  param_saved_name(params, i).text);
        if (has) error_append(err, "has rank %lld and alpha %g", (long long)has->rank, has->alpha);
        if (!has) error_append(err, p->frozen ? "is frozen" : "trains in full");
        error_append(err, "; leave the key out, or run `moiety convert --merge` and train a new "
                          "adapter over the result");
        status = MOIETY_BAD_INPUT;
    }
    param_table_free(&asked);
    return status;
}

moiety_status lora_add_to_table(param_table *params, const moiety_run *run, const run_inputs *in,
                                moiety_error *err)
{
    if (!continues_adapter(in)) return choose_by_keys(params, run, err);
    const moiety_status status =
        in->copied_model ? lora_copy(params, &in->copied_model->params, err)
                         : run_prefix_error(run, "model.from",
                                            adapter_add_to_table(&in->adapter, params, err), err);
    return status ? status : check_keys_agree(params, run, in, err);
}

static json_object *describe_tensors(const param_table *params)
{
    uint64_t sum = 0;
    long long count = 0;
    for (int64_t i = 0; i < params->count; i++) {
        const param_info *p = &params->entries[i];
        if (!param_is_trainable(p)) continue;
        const tensor_name name = param_saved_name(params, i);
        sum += checksum_of(name.text, strlen(name.text), (uint64_t)param_size(p));
        count++;
    }
    char text[64];
    snprintf(text, sizeof text, "%lld tensors, checksum %s", count, checksum_text(sum).text);
    return json_object_new_string(text);
}

void lora_add_settings(json_object *settings, const param_table *params)
{
    if (params->quantized_type != DTYPE_F32)
        json_object_object_add(settings, QUANTIZE_KEY,
                               json_object_new_string(quantization_name(params->quantized_type)));
    if (!has_adapters(params)) return;
    const lora_pair *experts = lora_first_pair(params, true), *first = lora_usual_pair(params);
    json_object_object_add(settings, "lora.rank", json_object_new_int64(first->rank));
    json_object_object_add(settings, "lora.alpha", json_object_new_double(first->alpha));
    if (experts)
        json_object_object_add(settings, "lora.expert_rank", json_object_new_int64(experts->rank));
    json_object_object_add(settings, LORA_TENSORS_KEY, describe_tensors(params));
}
