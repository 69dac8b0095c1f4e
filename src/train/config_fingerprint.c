/* A run's identity. */
#include "train/config_fingerprint.h"

#include "config/settings.h"
#include "train/settings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define START "model.from"

static json_object *data_identity(const corpus *c)
{
    char text[256];
    const int length =
        c->images.count
            ? snprintf(text, sizeof text, "%lld images, checksum %s", (long long)c->images.count,
                       checksum_text(c->images.fingerprint).text)
            : snprintf(text, sizeof text, "%lld tokens, checksum %s", (long long)c->stream.length,
                       checksum_text(stream_fingerprint(&c->stream)).text);
    if (!c->images.count && c->example_count)
        snprintf(text + length, sizeof text - (size_t)length, "; %lld examples, checksum %s",
                 (long long)c->example_count, checksum_text(examples_fingerprint(c)).text);
    return json_object_new_string(text);
}

int64_t config_fingerprint_epoch_sequences(const json_object *saved)
{
    const char *data = json_as_string(json_object_object_get(saved, "data.train"));
    const int64_t length = json_as_int(json_object_object_get(saved, "data.seq_len"));
    if (!data) return 0;
    const int64_t first = clamp_i64(strtoll(data, NULL, 10), 0, INT64_MAX / 4);
    if (strstr(data, " images")) return first;
    const char *rest = strchr(data, ';');
    const int64_t examples = rest ? clamp_i64(strtoll(rest + 1, NULL, 10), 0, INT64_MAX / 4) : 0;
    return length > 0 && length <= INT32_MAX ? ceil_div(max_i64(first - 1, 0), length) + examples
                                             : 0;
}

json_object *config_fingerprint_make(const moiety_run *run, const run_inputs *in)
{
    json_object *out = json_object_new_object();
    model_settings(out, &in->spec);
    run_settings(run, out);
    json_object_object_add(out, "router.balance_weight",
                           json_object_new_double(in->balance_weight));
    json_object_object_add(out, "router.jitter",
                           json_object_new_double(router_training_of(run, &in->spec).jitter));
    /* Their number may be raised, as that of the steps may. */
    if (run->train.epochs)
        json_object_object_add(out, "train.epochs", json_object_new_string("set"));
    json_object_object_add(out, "data.train", data_identity(&in->train));
    json_object_object_add(out, "data.tokenizer",
                           json_object_new_string(tokenizer_fingerprint(&in->tokenizer).text));
    return out;
}

void config_fingerprint_set_start(json_object *config_fingerprint, const char *start)
{
    json_object_object_add(config_fingerprint, START, json_object_new_string(start));
}

json_object *config_fingerprint_for_ranks(json_object *config_fingerprint, const run_inputs *in)
{
    json_object *copy = json_copy(config_fingerprint);
    json_object_object_add(copy, "data.valid", data_identity(&in->valid));
    return copy;
}

void config_fingerprint_take_start(json_object *config_fingerprint, const json_object *saved)
{
    const char *start = json_as_string(json_object_object_get(saved, START));
    if (start) config_fingerprint_set_start(config_fingerprint, start);
}

/* A run moves between a CPU and a GPU with no more than a note. */
static bool is_of_the_device(const char *key)
{
    return strcmp(key, "train.device") == 0 || strcmp(key, "train.precision") == 0;
}

static moiety_status list_changes(json_object *config_fingerprint, json_object *saved,
                                  text_list *changes, bool *matters, bool *reshapes,
                                  moiety_error *err)
{
    json_object *either = json_copy(config_fingerprint);
    json_merge_missing(either, saved);
    moiety_status status = MOIETY_OK;
    const char *key;
    const json_object *value;
    JSON_FOREACH (either, key, value) {
        if (status || json_object_equal(json_object_object_get(saved, key),
                                        json_object_object_get(config_fingerprint, key)))
            continue;
        *matters = *matters || !is_of_the_device(key);
        *reshapes = *reshapes || setting_shapes_tensors(key);
        status = text_list_add(changes, err, "%s was %s and is now %s", key,
                               json_quote_key(saved, key).text,
                               json_quote_key(config_fingerprint, key).text);
    }
    json_object_put(either);
    return status;
}

moiety_status config_fingerprint_check(json_object *config_fingerprint, json_object *saved,
                                       const char *source, bool accepts, text_list *changes,
                                       moiety_error *err)
{
    if (!json_has(config_fingerprint, START))
        config_fingerprint_take_start(config_fingerprint, saved);
    bool matters = false, reshapes = false;
    json_object *complete = json_object_new_object();
    run_default_settings(complete);
    json_merge(complete, saved);
    json_remove(complete, "router.gate"); /* some records have it, and it had one value */
    const moiety_status status =
        list_changes(config_fingerprint, complete, changes, &matters, &reshapes, err);
    json_object_put(complete);
    if (status || !matters || (accepts && !reshapes)) return status;
    error_set(err, "%s is from a run with other settings; ", source);
    if (reshapes)
        error_append(
            err, "its tensors do not fit these, so put them back, or choose another output.dir:");
    else
        error_append(err, "put them back, choose another output.dir, or go on under the new ones "
                          "with --accept-changes:");
    for (size_t i = 0; i < changes->count; i++) error_append(err, "\n  %s", changes->items[i]);
    return MOIETY_BAD_INPUT;
}
