/* The ranks, scales and targets in PEFT's adapter_config.json. */
#pragma once

#include "checkpoint/adapter_folder.h"
#include "model/param_names.h"

/* Sets the rank and the alpha that the config gives the adapter of a parameter or of a module.
 * Either name may be NULL. With use_rslora, alpha is converted so that the scale is alpha / rank.
 */
moiety_status adapter_config_look_up(lora_pair *pair, const peft_folder *a, const char *parameter,
                                     const char *module, moiety_error *err);

/* Refuses a linear module that has factors although the config does not target it. PEFT would
 * ignore those factors. */
moiety_status adapter_config_check_target(const peft_folder *a, const char *module, int32_t layer,
                                          moiety_error *err);

/* Returns whether the experts' factors are saved fused, and not with keys for each expert. */
bool adapter_fuses_experts(const param_table *t);

/* Returns the item of target_modules that PEFT takes for one projection of a layer's experts. */
tensor_name experts_target_name(const param_table *t, const param_decl *matrix, int part);

/* Returns the name of the inner one of PEFT's two wrappers of a stacked tensor's module. */
tensor_name inner_wrapper_of(tensor_name stacked);

/* Writes ADAPTER_CONFIG and BASE_RECORD for a table's adapters. */
moiety_status adapter_config_write(const char *folder, const param_table *t,
                                   const base_identity *base, moiety_error *err);
