/* Reads and validates a config's keys, with transformers' defaults. */
#include "config/keys.h"

#include "config/foreign_keys.h"

#include <stdlib.h>
#include <string.h>

bool key_is_given(const key_reader *r, const char *key)
{
    return json_has(r->config->values, key);
}

json_object *key_given(const key_reader *r, const char *key)
{
    return json_object_object_get(r->config->values, key);
}

json_object *key_value(const key_reader *r, const char *key)
{
    return key_is_given(r, key) ? key_given(r, key) : json_object_object_get(r->defaults, key);
}

bool key_applies(const key_reader *r, const char *key)
{
    return r->defaults ? json_has(r->defaults, key) : key_given(r, key) != NULL;
}

bool key_start_error(key_reader *r, const char *key)
{
    if (r->status) return false;
    const bool is_default = !key_is_given(r, key) && json_has(r->defaults, key);
    r->status = REFUSE(r->err, "%s%s is %s%s", config_key_location(r->config, key), key,
                       json_quote_key(is_default ? r->defaults : r->config->values, key).text,
                       is_default ? " (transformers' default)" : "");
    return true;
}

void reject_unknown_key(key_reader *r, nearest_word nearest)
{
    if (r->status || (nearest.best && nearest.distance == 0)) return;
    r->status = REFUSE(r->err, "%s%.200s is not a key of this model's config; ",
                       config_key_location(r->config, nearest.typed), nearest.typed);
    const char *equivalent = foreign_config_key(nearest.typed);
    if (equivalent && json_has(r->defaults, equivalent)) nearest.best = equivalent;
    if (nearest.best)
        error_append(r->err, "did you mean %s?", nearest.best);
    else if (equivalent || !foreign_key_suggest(nearest.typed, r->err))
        error_append(r->err, "remove it");
}

const char *note_if_defaulted(key_reader *r, const char *key)
{
    if (r->status || !r->notes || key_is_given(r, key) || !key_value(r, key)) return key;
    char *value = json_format(key_value(r, key), (json_style){0});
    r->status =
        value ? text_list_add(r->notes, r->err,
                              "the model's config leaves out %s; taking transformers' default, %s",
                              key, value)
              : FAIL_MEMORY(r->err);
    free(value);
    return key;
}

int64_t key_integer(key_reader *r, const char *key, int64_t min, int64_t max)
{
    const json_object *value = key_value(r, key);
    const int64_t number = json_as_int(value);
    REQUIRE(r, json_object_is_type(value, json_type_int) && number >= min && number <= max, key,
            "; use an integer from %lld to %lld", (long long)min, (long long)max);
    return clamp_i64(number, min, max);
}

int64_t key_bounded_size(key_reader *r, const char *key, int64_t min, int64_t limit)
{
    r->exceeds_limit |= !r->status && json_as_double(key_value(r, key)) > (double)limit;
    return key_integer(r, key, min, limit);
}

int64_t key_size(key_reader *r, const char *key, int64_t max)
{
    return key_bounded_size(r, note_if_defaulted(r, key), 1, max);
}

double key_number(key_reader *r, const char *key, double min)
{
    const json_object *value = key_value(r, key);
    const double number = json_as_double(value);
    const bool valid = json_is_number(value) && number >= min && number <= 1e30;
    REQUIRE(r, valid, key, "; use a number from %g to 1e30", min);
    return valid ? number : min;
}

float key_dropout_rate(key_reader *r, const char *key)
{
    const json_object *value = key_value(r, key);
    const double rate = json_as_double(value);
    const bool valid = !value || (json_is_number(value) && rate >= 0 && rate <= 1);
    REQUIRE(r, valid, key, "; use a number from 0 to 1");
    return valid ? (float)rate : 0;
}

int64_t key_integer_or(key_reader *r, const char *key, int64_t min, int64_t max, int64_t fallback)
{
    if (!key_applies(r, key) || !key_value(r, key)) return fallback;
    return key_integer(r, key, min, max);
}

double key_number_or(key_reader *r, const char *key, double min, double fallback)
{
    return key_applies(r, key) ? key_number(r, key, min) : fallback;
}

bool key_flag_or(key_reader *r, const char *key, bool fallback)
{
    if (!key_applies(r, key)) return fallback;
    REQUIRE(r, json_object_is_type(key_value(r, key), json_type_boolean), key,
            "; use true or false");
    return json_is_true(key_value(r, key));
}

bool key_enables_part(key_reader *r, part_switch part)
{
    return part.key ? key_flag_or(r, part.key, false) : part.always;
}

bool string_equals(const json_object *value, const char *text)
{
    return json_object_is_type(value, json_type_string) && strcmp(json_as_string(value), text) == 0;
}
