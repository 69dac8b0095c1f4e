/* A run's identity. */
#include "train/config_fingerprint.h"

#include "config/settings.h"
#include "train/settings.h"

#include <stdlib.h>
#include <string.h>

#define START "model.from"

static json_t *data_identity(const corpus *c)
{
    if (c->images.count)
        return json_sprintf("%lld images, checksum %s", (long long)c->images.count,
                            checksum_text(c->images.fingerprint).text);
    const long long tokens = c->stream.length;
    const short_text sum = checksum_text(stream_fingerprint(&c->stream));
    if (c->example_count == 0) return json_sprintf("%lld tokens, checksum %s", tokens, sum.text);
    return json_sprintf("%lld tokens, checksum %s; %lld examples, checksum %s", tokens, sum.text,
                        (long long)c->example_count, checksum_text(examples_fingerprint(c)).text);
}

int64_t config_fingerprint_epoch_sequences(const json_t *saved)
{
    const char *data = json_string_value(json_object_get(saved, "data.train"));
    const int64_t length = json_integer_value(json_object_get(saved, "data.seq_len"));
    if (!data) return 0;
    const int64_t first = clamp_i64(strtoll(data, NULL, 10), 0, INT64_MAX / 4);
    if (strstr(data, " images")) return first;
    const char *rest = strchr(data, ';');
    const int64_t examples = rest ? clamp_i64(strtoll(rest + 1, NULL, 10), 0, INT64_MAX / 4) : 0;
    return length > 0 && length <= INT32_MAX ? ceil_div(max_i64(first - 1, 0), length) + examples
                                             : 0;
}

moiety_status config_fingerprint_make(json_t **out, const moiety_run *run, const run_inputs *in,
                                      moiety_error *err)
{
    *out = json_object();
    moiety_status status = model_settings(*out, &in->spec, err);
    if (!status) status = run_settings(run, *out, err);
    json_put(*out, "router.balance_weight", json_real(in->balance_weight), &status, err);
    json_put(*out, "router.jitter", json_real(router_training_of(run, &in->spec).jitter), &status,
             err);
    /* Their number may be raised, as that of the steps may. */
    if (run->train.epochs) json_put(*out, "train.epochs", json_string("set"), &status, err);
    json_put(*out, "data.train", data_identity(&in->train), &status, err);
    json_put(*out, "data.tokenizer", json_string(tokenizer_fingerprint(&in->tokenizer).text),
             &status, err);
    return status;
}

moiety_status config_fingerprint_set_start(json_t *config_fingerprint, const char *start,
                                           moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    json_put(config_fingerprint, START, json_string(start), &status, err);
    return status;
}

json_t *config_fingerprint_for_ranks(json_t *config_fingerprint, const run_inputs *in)
{
    json_t *copy = json_shallow_copy(config_fingerprint);
    if (json_object_set_new(copy, "data.valid", data_identity(&in->valid)) == 0) return copy;
    json_decref(copy);
    return NULL;
}

moiety_status config_fingerprint_take_start(json_t *config_fingerprint, const json_t *saved,
                                            moiety_error *err)
{
    const char *start = json_string_value(json_object_get(saved, START));
    return start ? config_fingerprint_set_start(config_fingerprint, start, err) : MOIETY_OK;
}

/* A run moves between a CPU and a GPU with no more than a note. */
static bool is_of_the_device(const char *key)
{
    return strcmp(key, "train.device") == 0 || strcmp(key, "train.precision") == 0;
}

static moiety_status list_changes(json_t *config_fingerprint, json_t *saved, text_list *changes,
                                  bool *matters, bool *reshapes, moiety_error *err)
{
    json_t *either = json_shallow_copy(config_fingerprint);
    moiety_status status =
        json_object_update_missing(either, saved) == 0 ? MOIETY_OK : FAIL_MEMORY(err);
    for (void *at = json_object_iter(either); at && !status;
         at = json_object_iter_next(either, at)) {
        const char *key = json_object_iter_key(at);
        const json_t *then = json_object_get(saved, key),
                     *now = json_object_get(config_fingerprint, key);
        if (json_equal(now, then)) continue;
        *matters = *matters || !is_of_the_device(key);
        *reshapes = *reshapes || setting_shapes_tensors(key);
        status = text_list_add(changes, err, "%s was %s and is now %s", key, json_quote(then).text,
                               json_quote(now).text);
    }
    json_decref(either);
    return status;
}

moiety_status config_fingerprint_check(json_t *config_fingerprint, json_t *saved,
                                       const char *source, bool accepts, text_list *changes,
                                       moiety_error *err)
{
    moiety_status status = json_object_get(config_fingerprint, START)
                               ? MOIETY_OK
                               : config_fingerprint_take_start(config_fingerprint, saved, err);
    bool matters = false, reshapes = false;
    json_t *complete = json_object();
    if (!status) status = run_default_settings(complete, err);
    if (!status && json_object_update(complete, saved) != 0) status = FAIL_MEMORY(err);
    json_object_del(complete, "router.gate"); /* some records have it, and it had one value */
    if (!status)
        status = list_changes(config_fingerprint, complete, changes, &matters, &reshapes, err);
    json_decref(complete);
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
