/* The names of a model's tensors. Layers declare the names that most of transformers' families use,
 * and a family's rules rename those that differ in that family. */
#pragma once

#include "model/param_table.h"

typedef struct {
    char text[160];
} tensor_name;

typedef enum {
    NAME_SAVED,      /* in the family's safetensors files */
    NAME_STATE_DICT, /* in the model that AutoModelForCausalLM loads, which stacks the experts */
    NAME_UNSTACKED,  /* like NAME_SAVED, but each expert has its own name in every family */
} name_form;

/* A LoRA factor has one name in every form: the one that PEFT gives it if each expert is a module.
 * An A that two parts share is named after the first. */
tensor_name param_name(const param_table *t, int64_t index, name_form form);

static inline tensor_name param_saved_name(const param_table *t, int64_t index)
{
    return param_name(t, index, NAME_SAVED);
}

/* Returns the name within its module that an entry's layer declared, such as
 * "mlp.experts.#.up_proj.weight". It is the same in every family. */
tensor_name param_declared_name(const param_info *p);

/* Returns the module's entry that has this declared name, or -1. For routed experts, that is the
 * first expert's entry. */
int64_t param_find(const param_table *t, module_id module, const char *declared_name);

/* Turns a name that a block's layers declare into the family's full name. The first # in the result
 * stands for the layer, and the second for the expert. */
tensor_name block_name_pattern(const family *f, const char *declared_name, name_form form);

/* Returns the name of a part of a declaration that is no LoRA factor, as such a pattern. */
tensor_name param_name_pattern(const param_table *t, const param_decl *decl, int part,
                               name_form form);

/* transformers reads and writes a language model that has a wrapper under either's prefix. This
 * returns a name with the prefix that the table's model saves, possibly in `storage`. */
const char *with_saved_prefix(const param_table *t, const char *name, tensor_name *storage);

/* Returns the name without its last component, which is the name of the tensor's module. */
tensor_name module_of(tensor_name name);

/* Whether a tensor or a module is part of `module`, at any depth. */
bool is_in_module(const char *name, const char *module);

#define PEFT_PREFIX "base_model.model."

/* Returns the name in a PEFT file of a module's LoRA factor or, with FACTOR_NONE, of a tensor. */
tensor_name peft_name(const char *name, lora_factor factor);

/* Replaces the first # of a pattern with `layer`, and the second with `expert`. */
tensor_name fill_name_pattern(const char *pattern, int32_t layer, int32_t expert);
