/* Gives type-checked access to json-c's values, and builds arrays, objects and strings. */
#include "formats/json.h"

#include "formats/utf8.h"

bool json_is_number(const json_object *value)
{
    return json_object_is_type(value, json_type_int) ||
           json_object_is_type(value, json_type_double);
}

bool json_is_true(const json_object *value)
{
    return json_object_is_type(value, json_type_boolean) && json_object_get_boolean(value);
}

bool json_is_false(const json_object *value)
{
    return json_object_is_type(value, json_type_boolean) && !json_object_get_boolean(value);
}

int64_t json_as_int(const json_object *value)
{
    return json_object_is_type(value, json_type_int) ? json_object_get_int64(value) : 0;
}

double json_as_double(const json_object *value)
{
    return json_is_number(value) ? json_object_get_double(value) : 0;
}

const char *json_as_string(const json_object *value)
{
    return json_object_is_type(value, json_type_string)
               ? json_object_get_string((json_object *)value)
               : NULL;
}

text_span json_span(const json_object *string)
{
    return (text_span){json_as_string(string), (size_t)json_object_get_string_len(string)};
}

size_t json_item_count(const json_object *array)
{
    return json_object_is_type(array, json_type_array) ? json_object_array_length(array) : 0;
}

json_object *json_item(const json_object *array, size_t index)
{
    return index < json_item_count(array) ? json_object_array_get_idx(array, index) : NULL;
}

size_t json_key_count(const json_object *object)
{
    return json_object_get_object(object) ? (size_t)json_object_object_length(object) : 0;
}

struct lh_entry *json_first_entry(const json_object *object)
{
    const struct lh_table *table = json_object_get_object(object);
    return table ? table->head : NULL;
}

json_object *json_object_of(const json_member *members)
{
    json_object *object = json_object_new_object();
    for (; members->key; members++) json_object_object_add(object, members->key, members->value);
    return object;
}

json_object *json_array_of(json_object *const *items, size_t count)
{
    json_object *array = json_object_new_array();
    for (size_t i = 0; i < count; i++) json_object_array_add(array, items[i]);
    return array;
}

json_object *json_float_array(const float *values, int64_t count)
{
    json_object *array = json_object_new_array();
    for (int64_t i = 0; i < count; i++)
        json_object_array_add(array, json_object_new_double(values[i]));
    return array;
}

/* If memory for the replacements runs out, the invalid bytes stay until json_format writes them. */
json_object *json_lossy_span(text_span text)
{
    byte_buffer clean = {0};
    if (utf8_valid_size(text.bytes, text.size) < text.size)
        utf8_add_lossy(&clean, text.bytes, text.size);
    if (clean.size && !clean.failed) text = (text_span){clean.bytes, clean.size};
    json_object *string = json_object_new_string_len(text.bytes, (int)text.size);
    buffer_free(&clean);
    return string;
}

json_object *json_lossy_string(const char *text)
{
    return json_lossy_span((text_span){text, strlen(text)});
}

json_object *json_copy(const json_object *value)
{
    json_object *copy = NULL;
    json_object_deep_copy((json_object *)value, &copy, NULL);
    return copy;
}

void json_merge(json_object *into, const json_object *from)
{
    const char *key;
    const json_object *value;
    JSON_FOREACH (from, key, value) json_object_object_add(into, key, json_copy(value));
}

void json_merge_missing(json_object *into, const json_object *from)
{
    const char *key;
    const json_object *value;
    JSON_FOREACH (from, key, value) {
        if (!json_has(into, key)) json_object_object_add(into, key, json_copy(value));
    }
}

bool json_remove(json_object *object, const char *key)
{
    if (!json_has(object, key)) return false;
    json_object_object_del(object, key);
    return true;
}
