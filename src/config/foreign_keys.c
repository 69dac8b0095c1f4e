/* Maps the common keys of transformers' TrainingArguments, TRL, axolotl, torchtitan and Megatron to
 * their equivalents in a run file. */
#include "config/foreign_keys.h"

#include "base/integer.h"
#include "base/text.h"

#include <string.h>

typedef struct {
    /* The other trainers' names, separated by spaces. A dotted name matches only in that
     * section. */
    const char *names;
    const char *equivalent; /* The run file's key, or NULL if there is none. */
    const char *note;       /* Explains a different meaning or a missing equivalent, or is NULL. */
} foreign_key;

static const foreign_key foreign_keys[] = {
    /* ---- Sections ---- */
    {"training training_args trainer", "train"},
    {"optim", "optimizer.name"},
    {"parallelism", "parallel"},
    {"checkpoint checkpointing", "output"},

    /* ---- The model ---- */
    {"model_name_or_path pretrained_model_name_or_path base_model model_name model_id model_path "
     "pretrained_checkpoint initial_load_path model.name model.path",
     "model.from"},
    {"resume_from_checkpoint auto_resume_from_checkpoints resume load load_step", NULL,
     "the same command resumes from output.dir by itself, and model.from starts a new run from "
     "saved weights"},
    {"base_model_config overrides_of_model_config model_config flavor", "model.config"},
    {"model_type", "model.config.model_type"},
    {"vocab_size", "model.config.vocab_size"},
    {"hidden_size", "model.config.hidden_size"},
    {"intermediate_size ffn_hidden_size", "model.config.intermediate_size"},
    {"num_hidden_layers num_layers n_layers", "model.config.num_hidden_layers"},
    {"num_attention_heads num_heads n_heads", "model.config.num_attention_heads"},
    {"num_key_value_heads num_query_groups n_kv_heads", "model.config.num_key_value_heads"},
    {"num_local_experts num_experts", "model.config.num_local_experts",
     "Some families call it num_experts or n_routed_experts"},
    {"num_experts_per_tok moe_router_topk top_k", "model.config.num_experts_per_tok"},
    {"unfrozen_parameters", "model.freeze", "It names the frozen tensors"},
    {"adapter use_peft peft_config use_lora finetuning_type lora_r lora_rank lora.r", "lora.rank"},
    {"lora_alpha", "lora.alpha"},
    {"lora_target_modules target_modules lora_target lora_target_linear target_parameters",
     "lora.targets"},
    {"lora_modules_to_save modules_to_save additional_target", "lora.also_train"},
    {"lora_dropout use_dora use_rslora", NULL,
     "moiety computes plain LoRA, without dropout; leave it out"},
    {"load_in_4bit load_in_8bit quantization_bit quantization quantization_config",
     "model.quantize", "It takes q8_0 or nf4"},
    {"attn_implementation flash_attention use_flash_attn torch_compile compile trust_remote_code",
     NULL, "moiety runs its own kernels; leave it out"},

    /* ---- Data ---- */
    {"dataset datasets dataset_name dataset_path data_path data_files train_file train_data "
     "train_dataset train_data_path data.name data.path",
     "data.train", "It takes local files: a path, a glob or a list of them"},
    {"eval_dataset test_datasets validation_file eval_file valid_data_path validation val "
     "data.eval data.test",
     "data.valid"},
    {"val_set_size validation_split_percentage split", "data.valid",
     "It takes separate files, not a fraction of data.train"},
    {"tokenizer_name tokenizer_name_or_path tokenizer_path tokenizer_model tokenizer_type "
     "tokenizer_config hf_assets_path",
     "data.tokenizer"},
    {"max_seq_length max_seq_len max_length seq_length sequence_len sequence_length block_size "
     "context_length",
     "data.seq_len"},
    {"dataset_prepared_path data_cache_path cache_dir", "data.cache"},
    {"shuffle_dataset shuffle_merged_datasets", "data.shuffle"},
    {"packing sample_packing pad_to_sequence_len group_by_length padding_free", NULL,
     "texts are always packed, and examples are never padded; leave it out"},
    {"completion_only_loss train_on_inputs dataset_text_field", NULL,
     "a record with \"text\" is trained on in full, and one with \"prompt\" and \"completion\" "
     "only on its completion"},
    {"dataloader_num_workers dataset_num_proc dataset_processes num_workers", NULL,
     "data is read with no worker processes; leave it out"},

    /* ---- Steps and batches ---- */
    {"max_steps train_iters max_iters num_steps num_train_steps num_training_steps total_steps",
     "train.steps"},
    {"num_train_epochs num_epochs max_epochs n_epochs", "train.epochs"},
    {"train_samples", "train.steps", "It counts steps of train.global_batch sequences each"},
    {"global_batch_size", "train.global_batch"},
    {"batch_size train_batch_size", "train.global_batch",
     "It counts a step's sequences on all ranks together, and train.micro_batch those in one "
     "forward pass on a rank"},
    {"per_device_train_batch_size micro_batch_size local_batch_size "
     "train_micro_batch_size_per_gpu",
     "train.micro_batch",
     "Also set train.global_batch, which counts a step's sequences on all ranks together"},
    {"gradient_accumulation_steps gradient_accumulation grad_accum_steps grad_accum "
     "accumulate_grad_batches",
     NULL,
     "set train.micro_batch to the batch of one device, and train.global_batch to that times the "
     "accumulation steps times the data-parallel ranks"},
    {"per_device_eval_batch_size eval_batch_size", NULL,
     "validation uses train.micro_batch; leave it out"},
    {"data_seed random_seed", "train.seed"},
    {"eval_steps eval_interval validation.freq", "train.eval_every"},
    {"eval_strategy evaluation_strategy evals_per_epoch do_eval", "train.eval_every",
     "It counts the steps between validations on data.valid"},
    {"exit_interval", "train.stop_at", "It is the single step at which the run saves and exits"},
    {"use_cpu no_cuda device_map", "train.device", "It is cpu or cuda"},
    {"bf16 fp16 tf32 mixed_precision mixed_precision_param torch_dtype train.dtype training.dtype "
     "model.dtype",
     "train.precision", "It is fp32 or bf16"},
    {"deterministic deterministic_mode full_determinism", NULL,
     "every run is deterministic; leave it out"},

    /* ---- The optimizer ---- */
    {"learning_rate max_lr peak_lr", "optimizer.lr"},
    {"optimizer_type optimizer.type", "optimizer.name"},
    {"adam_beta1 adam_beta2 beta1 beta2", "optimizer.betas", "It takes both, as in [0.9, 0.95]"},
    {"adam_epsilon adam_eps epsilon", "optimizer.eps"},
    {"sgd_momentum", "optimizer.momentum"},
    {"max_grad_norm max_norm clip_grad clip_grad_norm grad_clip gradient_clipping "
     "gradient_clip_val",
     "optimizer.clip"},
    {"lr_scheduler_type lr_scheduler lr_schedule scheduler lr_decay_style decay_type",
     "optimizer.schedule", "It is constant, linear, cosine or wsd, after optimizer.warmup steps"},
    {"lr_decay_iters", NULL, "the decay spans train.steps; leave it out"},
    {"warmup_steps num_warmup_steps lr_warmup_iters warmup_iters", "optimizer.warmup"},
    {"warmup_ratio lr_warmup_fraction", "optimizer.warmup",
     "It counts steps, so multiply the ratio by train.steps"},
    {"min_learning_rate", "optimizer.min_lr"},
    {"min_lr_factor min_lr_rate min_lr_ratio cosine_min_lr_ratio", "optimizer.min_lr",
     "It is a learning rate, so multiply the ratio by optimizer.lr"},
    {"ema_decay", "optimizer.ema"},

    /* ---- The router ---- */
    {"router_aux_loss_coef moe_aux_loss_coeff aux_loss_coef", "router.balance_weight"},
    {"moe_router_load_balancing_type moe_router_enable_expert_bias", "router.balance",
     "It is layer, first_choice, pooled, bias or none"},
    {"moe_router_bias_update_rate load_balance_coeff", "router.bias_rate"},
    {"router_z_loss_coef moe_z_loss_coeff", "router.z_weight"},
    {"moe_expert_capacity_factor", "router.capacity_factor"},
    {"moe_token_drop_policy", "router.drop_order", "It is token or priority"},
    {"router_jitter_noise moe_input_jitter_eps", "router.jitter"},

    /* ---- Ranks ---- */
    {"expert_model_parallel_size expert_parallel_degree expert_parallel_size ep_size",
     "parallel.ep"},
    {"pipeline_model_parallel_size pipeline_parallel_degree pipeline_parallel_size pp_size",
     "parallel.pp"},
    {"dp dp_size data_parallel_size data_parallel_replicate_degree", NULL,
     "data parallelism is the ranks divided by parallel.ep and parallel.pp; leave it out"},
    {"tp cp tp_size tensor_model_parallel_size tensor_parallel_degree tensor_parallel_size "
     "context_parallel_size context_parallel_degree sequence_parallel",
     NULL,
     "there is no tensor or context parallelism; parallel.ep, parallel.pp and parallel.zero "
     "spread a model over the ranks"},
    {"deepspeed zero_stage zero_optimization fsdp fsdp_config data_parallel_shard_degree "
     "use_distributed_optimizer",
     "parallel.zero", "It is the ZeRO stage, from 0 to 3; 3 shards as FSDP does"},
    {"gradient_checkpointing activation_checkpointing activation_checkpoint "
     "recompute_activations recompute_granularity",
     "parallel.recompute", "It is true or false"},
    {"num_threads", "parallel.threads"},
    {"ddp_timeout train_timeout_seconds", "parallel.timeout"},
    {"distributed_timeout_minutes", "parallel.timeout", "It counts seconds"},

    /* ---- Output ---- */
    {"output_dir out_dir dump_folder save save_dir checkpoint_dir checkpoint.folder output.path",
     "output.dir"},
    {"save_steps save_interval checkpoint.interval", "output.save_every"},
    {"save_strategy saves_per_epoch", "output.save_every",
     "It counts the steps between checkpoints"},
    {"save_total_limit keep_latest_k", "output.keep"},
    {"async_mode", "output.async_save", "It is true or false"},
    {"overwrite_output_dir", NULL,
     "a run resumes from output.dir; name another folder to start a new run"},
    {"report_to use_tensorboard enable_tensorboard tensorboard_dir logging_dir",
     "output.tensorboard", "It is true or false, and the events go into output.dir"},
    {"logging_steps logging_strategy log_interval log_freq wandb_project run_name", NULL,
     "every step is logged, to metrics.jsonl in output.dir; leave it out"},
};

static bool has_name(const foreign_key *entry, const char *name)
{
    const size_t length = strlen(name);
    for (const char *cursor = entry->names; *cursor; cursor += strspn(cursor, " ")) {
        size_t matched = 0;
        while (matched < length && cursor[matched] != ' ' &&
               cursor[matched] == key_letter(name[matched]))
            matched++;
        const size_t name_length = strcspn(cursor, " ");
        if (matched == length && matched == name_length) return true;
        cursor += name_length;
    }
    return false;
}

/* Looks up the full dotted key, and then the key with each leading section removed in turn. */
static const foreign_key *find_foreign_key(const char *key)
{
    for (; key; key = strchr(key, '.') ? strchr(key, '.') + 1 : NULL) {
        for (size_t i = 0; i < COUNT_OF(foreign_keys); i++) {
            if (has_name(&foreign_keys[i], key)) return &foreign_keys[i];
        }
    }
    return NULL;
}

bool foreign_key_suggest(const char *key, moiety_error *err)
{
    const foreign_key *found = find_foreign_key(key);
    if (!found) return false;
    if (found->equivalent) error_append(err, "did you mean %s?", found->equivalent);
    if (found->note) error_append(err, "%s%s", found->equivalent ? " " : "", found->note);
    return true;
}

const char *foreign_config_key(const char *key)
{
    static const char section[] = "model.config.";
    const foreign_key *found = find_foreign_key(key);
    const bool is_config_key =
        found && found->equivalent && strstr(found->equivalent, section) == found->equivalent;
    return is_config_key ? found->equivalent + strlen(section) : NULL;
}
