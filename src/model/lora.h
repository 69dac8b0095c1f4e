/* Adding LoRA adapters to a parameter table.
 *
 * The caller calls lora_begin, chooses the adapters with lora_add_pair and the tensors that train
 * in full with lora_keep_in_adapter, and calls lora_finish. lora_choose and lora_copy do all of
 * that. */
#pragma once

#include "model/lora_settings.h"
#include "model/param_names.h"

/* Freezes every tensor. */
void lora_begin(param_table *t);

/* Gives an adapter to `parts` parts of a matrix. Call it in the order of the parts. */
void lora_add_pair(param_decl *matrix, int first_part, int parts, int64_t rank, double alpha);

/* Makes the adapter's file hold one of the base's tensors. */
static inline void lora_keep_in_adapter(param_info *p, bool trains)
{
    p->in_adapter = true;
    p->frozen = !trains;
}

/* Appends the factors' declarations and entries. Pointers into the table become invalid. */
moiety_status lora_finish(param_table *t, moiety_error *err);

/* Gives `t` the adapters of `from`, if that has any. Both must have one base model. */
moiety_status lora_copy(param_table *t, const param_table *from, moiety_error *err);

/* Returns the adapter of a part of a matrix, or NULL. */
const lora_pair *lora_pair_of(const param_decl *matrix, int part);

/* Returns the table's first adapter within routed experts, or outside them; or NULL. */
const lora_pair *lora_first_pair(const param_table *t, bool of_experts);

/* Returns the adapter whose rank and alpha stand for those of a table that has adapters. */
static inline const lora_pair *lora_usual_pair(const param_table *t)
{
    return lora_first_pair(t, !lora_first_pair(t, false));
}

/* Adds the adapters that the settings ask for. Zero and empty values take their defaults. A target
 * that matches nothing is refused, and `*key` is then the name of the setting at fault. */
moiety_status lora_choose(param_table *t, const lora_settings *settings, const char **key,
                          moiety_error *err);

/* Returns whether a name is `suffix`, or ends with a dot and `suffix`. `suffix` may be a glob. */
bool name_ends_with_glob(const char *name, const char *suffix);
