/* A run's adapters: where they come from, and how they enter the run's settings. */
#pragma once

#include "train/inputs.h"

/* Returns whether the run trains adapters. They are new, or those of model.from or a copied model.
 */
bool run_uses_lora(const moiety_run *run, const run_inputs *in);

/* Refuses keys that contradict LoRA, or that need it. Call it once the model's folder is known. */
moiety_status lora_check_keys(const moiety_run *run, const run_inputs *in, moiety_error *err);

/* Sets `in->base`, and refuses a model.config that changes the base. Call it once `in->spec` is
 * known. */
moiety_status lora_identify_base(run_inputs *in, const moiety_run *run, moiety_error *err);

/* Gives a table of the base model the run's adapters. */
moiety_status lora_add_to_table(param_table *params, const moiety_run *run, const run_inputs *in,
                                moiety_error *err);

/* Returns the type of the frozen routed experts: that of model.quantize, or else the one that the
 * initial adapter was trained over. */
dtype run_quantized_type(const moiety_run *run, const run_inputs *in);

/* Adds the settings of the table's adapters and quantization, if it has any. */
void lora_add_settings(json_object *settings, const param_table *params);
