/* Converts each form of an xFormers stack config to a list of stacks, and applies overrides to
 * it. */
#include "config/encoders.h"

#include <stdlib.h>
#include <string.h>

const char *const activation_names[ACTIVATION_COUNT] = {"swiglu",       "relu",      "gelu",
                                                        "gelu_tanh",    "silu",      "leaky_relu",
                                                        "squared_relu", "star_relu", "smelu"};

static bool is_mapping_of_stacks(json_object *object)
{
    const char *key;
    const json_object *value;
    JSON_FOREACH (object, key, value) {
        if (!json_object_is_type(value, json_type_object)) return false;
    }
    return json_key_count(object) > 0 && !json_object_object_get(object, "multi_head_config");
}

const json_object *encoders_unwrap_hydra(const json_object *stacks)
{
    const json_object *only_value =
        json_key_count(stacks) == 1 ? lh_entry_v(json_first_entry(stacks)) : NULL;
    return json_has(only_value, "stack_configs") ? only_value : stacks;
}

json_object *encoders_to_list(const json_object *stacks)
{
    json_object *inner;
    if (!json_object_object_get_ex(encoders_unwrap_hydra(stacks), "stack_configs", &inner))
        inner = (json_object *)stacks;
    if (json_object_is_type(inner, json_type_array)) return json_copy(inner);
    if (!is_mapping_of_stacks(inner)) return JSON_ARRAY(json_copy(inner));
    json_object *list = json_object_new_array(), *value;
    const char *name;
    JSON_FOREACH (inner, name, value) json_object_array_add(list, json_copy(value));
    return list;
}

static moiety_status set_nested(json_object *object, const char *key, json_object *value,
                                moiety_error *err)
{
    const size_t length = strcspn(key, ".");
    if (!json_object_is_type(object, json_type_object))
        return REFUSE(err, "the parent of %s is not a mapping; set the parent instead, as {...}",
                      key);
    char *first = strndup(key, length);
    if (!first) return FAIL_MEMORY(err);
    if (!key[length])
        json_object_object_add(object, first, json_copy(value));
    else if (!json_object_object_get(object, first))
        json_object_object_add(object, first, json_object_new_object());
    json_object *inner = json_object_object_get(object, first);
    free(first);
    return key[length] ? set_nested(inner, key + length + 1, value, err) : MOIETY_OK;
}

moiety_status encoders_set_key(json_object **stacks, const char *key, json_object *value,
                               moiety_error *err)
{
    json_object *list = encoders_to_list(*stacks);
    json_object_put(*stacks);
    *stacks = list;
    const size_t count = json_item_count(*stacks), digits = strspn(key, "0123456789");
    if (count > MAX_ENCODERS)
        return REFUSE(err, "there are %zu stacks; give at most %d", count, MAX_ENCODERS);
    if (digits && (key[digits] == '.' || !key[digits])) {
        const size_t stack_index = strtoull(key, NULL, 10);
        if (stack_index >= count)
            return REFUSE(err, "there is no stack %zu among the %zu; count them from 0",
                          stack_index, count);
        if (key[digits])
            return set_nested(json_item(*stacks, stack_index), key + digits + 1, value, err);
        json_object_array_put_idx(*stacks, stack_index, json_copy(value));
        return MOIETY_OK;
    }
    moiety_status status = MOIETY_OK;
    for (size_t i = 0; !status && i < count; i++)
        status = set_nested(json_item(*stacks, i), key, value, err);
    return status;
}
