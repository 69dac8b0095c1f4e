/* The forms in which encoders are written: as the factory nests them. */
#include "config/encoders.h"

#include <stdlib.h>
#include <string.h>

const char *const activation_names[ACTIVATION_COUNT] = {"swiglu",       "relu",      "gelu",
                                                        "gelu_tanh",    "silu",      "leaky_relu",
                                                        "squared_relu", "star_relu", "smelu"};

static bool names_stacks(json_t *object)
{
    const char *key;
    const json_t *value;
    json_object_foreach (object, key, value) {
        if (!json_is_object(value)) return false;
    }
    return json_object_size(object) > 0 && !json_object_get(object, "multi_head_config");
}

const json_t *encoders_unwrapped(const json_t *stacks)
{
    const json_t *only = json_object_iter_value(json_object_iter((json_t *)stacks));
    return json_object_size(stacks) == 1 && json_object_get(only, "stack_configs") ? only : stacks;
}

json_t *encoders_listed(const json_t *stacks)
{
    json_t *inner = json_object_get(encoders_unwrapped(stacks), "stack_configs");
    if (!inner) inner = (json_t *)stacks;
    if (json_is_array(inner)) return json_shallow_copy(inner);
    if (!names_stacks(inner)) return json_pack("[O?]", inner);
    json_t *list = json_array(), *value;
    moiety_status status = MOIETY_OK;
    const char *name;
    json_object_foreach (inner, name, value) json_append(list, json_incref(value), &status, NULL);
    if (!status) return list;
    json_decref(list);
    return NULL;
}

static moiety_status set_deep(json_t *object, const char *key, json_t *value, moiety_error *err)
{
    const size_t length = strcspn(key, ".");
    if (!json_is_object(object))
        return REFUSE(err, "there is no mapping for %s to lie in; give the whole of it, as {...}",
                      key);
    if (!key[length])
        return json_object_set_new(object, key, json_deep_copy(value)) ? FAIL_MEMORY(err)
                                                                       : MOIETY_OK;
    const json_t *inner = json_object_getn(object, key, length);
    if ((!inner || json_is_null(inner)) && json_object_setn_new(object, key, length, json_object()))
        return FAIL_MEMORY(err);
    return set_deep(json_object_getn(object, key, length), key + length + 1, value, err);
}

moiety_status encoders_edit(json_t **stacks, const char *key, json_t *value, moiety_error *err)
{
    json_t *list = encoders_listed(*stacks);
    json_decref(*stacks);
    *stacks = list;
    if (!*stacks) return FAIL_MEMORY(err);
    const size_t count = json_array_size(*stacks), digits = strspn(key, "0123456789");
    if (count > MAX_ENCODERS)
        return REFUSE(err, "there are %zu stacks; give at most %d", count, MAX_ENCODERS);
    if (digits && (key[digits] == '.' || !key[digits])) {
        const size_t number = strtoull(key, NULL, 10);
        if (number >= count)
            return REFUSE(err, "there is no stack %zu among the %zu; count them from 0", number,
                          count);
        if (key[digits])
            return set_deep(json_array_get(*stacks, number), key + digits + 1, value, err);
        return json_array_set_new(*stacks, number, json_deep_copy(value)) ? FAIL_MEMORY(err)
                                                                          : MOIETY_OK;
    }
    moiety_status status = MOIETY_OK;
    for (size_t i = 0; !status && i < count; i++)
        status = set_deep(json_array_get(*stacks, i), key, value, err);
    return status;
}
