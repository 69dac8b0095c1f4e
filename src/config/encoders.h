/* Reads the encoder configs of xFormers' model factory. `stacks` is one stack, a list of stacks, a
 * mapping of named stacks, or any of those under the key `stack_configs`. */
#pragma once

#include "config/config.h"

/* Validates the stacks and fills `out`. In an error message, `location`, such as "vit.yaml: ",
 * comes before "stack.". `notes` may be NULL. */
moiety_status encoders_describe(encoder_list *out, const json_object *stacks, const char *location,
                                text_list *notes, moiety_error *err);

/* A Hydra config wraps `stack_configs` in one more key. Returns the value of that key, or `stacks`
 * if there is no such wrapper. */
const json_object *encoders_unwrap_hydra(const json_object *stacks);

/* Returns a new list with a copy of each stack, whichever form `stacks` has. */
json_object *encoders_to_list(const json_object *stacks);

/* Sets a dotted key to `value`. If the key starts with a number, it is set in the stack with that
 * index, and otherwise in every stack. `*stacks` is replaced by its list form. */
moiety_status encoders_set_key(json_object **stacks, const char *key, json_object *value,
                               moiety_error *err);

/* The config's name for each value of the enum `activation`, or NULL if encoders lack it. */
extern const char *const activation_names[ACTIVATION_COUNT];
