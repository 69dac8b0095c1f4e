/* The encoder stacks of xFormers' model factory: one, a list, a mapping of named ones, or any of
 * those under `stack_configs`. */
#pragma once

#include "config/config.h"

/* Checks and describes them. `place`, such as "vit.yaml: ", goes before "stack." in a message.
 * `notes` may be NULL. */
moiety_status encoders_describe(encoder_list *out, const json_object *stacks, const char *place,
                                text_list *notes, moiety_error *err);

/* What lies under the one key around `stack_configs` in a file for Hydra, or else `stacks`. */
const json_object *encoders_unwrapped(const json_object *stacks);

/* A new list with a copy of each stack, whatever form they have. */
json_object *encoders_listed(const json_object *stacks);

/* Gives a dotted key this value: in the stack that its first part numbers, or else in all.
 * `*stacks` is replaced with its list. */
moiety_status encoders_edit(json_object **stacks, const char *key, json_object *value,
                            moiety_error *err);

/* Indexed by `activation`. */
extern const char *const activation_names[ACTIVATION_COUNT];
