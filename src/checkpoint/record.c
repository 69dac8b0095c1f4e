/* trainer.json. It holds a checksum of its own text, taken with zeros in that checksum's place. */
#include "checkpoint/record.h"

#include "base/checksum.h"
#include "base/integer.h"
#include "checkpoint/manifest.h"

#include <stdlib.h>
#include <string.h>

#define OWN_SUM "own_checksum"
#define BLANK_SUM "0000000000000000"
enum { SUM_DIGITS = sizeof BLANK_SUM - 1 };

json_t *record_to_json(const checkpoint_record *r)
{
    return json_pack("{s:s, s:i, s:I, s:I, s:I, s:I, s:I, s:I, s:I, s:o}", "program", "moiety",
                     "format_version", CHECKPOINT_FORMAT, "numerics_version",
                     (json_int_t)r->numerics, "data_version", (json_int_t)r->data_version, "step",
                     (json_int_t)r->progress.step, "steps", (json_int_t)r->steps, "data_position",
                     (json_int_t)r->progress.position, "updates", (json_int_t)r->updates,
                     "skipped_in_a_row", (json_int_t)r->progress.skipped_in_a_row, "settings",
                     json_deep_copy(r->settings));
}

moiety_status record_from_json(checkpoint_record *record, json_t *value, const char *place,
                               moiety_error *err)
{
    *record = (checkpoint_record){0};
    const char *program = json_string_value(json_object_get(value, "program"));
    if (!program || strcmp(program, "moiety") != 0)
        return DAMAGED(err, "%s is damaged, or was not written by moiety", place);
    const json_int_t format = json_integer_value(json_object_get(value, "format_version"));
    if (format > CHECKPOINT_FORMAT)
        return REFUSE(err, "%s is of format %lld, and this version reads up to %d; upgrade moiety",
                      place, format, CHECKPOINT_FORMAT);

    json_int_t numerics = 0, step = 0, steps = 0, position = 0, updates = 0, skipped = 0;
    json_t *settings = json_object_get(value, "settings");
    const struct {
        const char *key;
        json_int_t *into;
    } counts[] = {
        {"numerics_version", &numerics}, {"step", &step},       {"steps", &steps},
        {"data_position", &position},    {"updates", &updates}, {"skipped_in_a_row", &skipped}};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        const json_t *count = json_object_get(value, counts[i].key);
        if (!json_is_integer(count))
            return DAMAGED(err, "%s is damaged: it has no whole number for %s", place,
                           counts[i].key);
        *counts[i].into = json_integer_value(count);
    }
    if (format < 1 || step < 0 || position < 0 || position > INT64_MAX / 2 || updates < 0 ||
        updates > step || skipped < 0 || skipped > step || !json_is_object(settings))
        return DAMAGED(err, "%s is damaged: its values are impossible", place);
    *record = (checkpoint_record){
        {step, position, skipped}, steps, updates, numerics, json_incref(settings)};
    record->data_version = max_i64(json_integer_value(json_object_get(value, "data_version")), 1);
    return MOIETY_OK;
}

static bool matches_own_sum(char *text, size_t size, const char *sum)
{
    char *digits = sum && strlen(sum) == SUM_DIGITS ? strstr(text, sum) : NULL;
    if (!digits) return false;
    memset(digits, '0', SUM_DIGITS);
    return strcmp(sum, checksum_text(file_sum_of(text, size)).text) == 0;
}

static bool stays_inside(json_t *manifest)
{
    const char *name;
    const json_t *entry;
    json_object_foreach (manifest, name, entry) {
        if (name[0] == '/' || name[0] == '.' || strstr(name, "/.") || strstr(name, "//") ||
            !*name || strlen(name) > NAME_MAX)
            return false;
    }
    return json_object_size(manifest) > 0;
}

/* The limits are far above what any run writes, so a file past them is damaged. One that only lacks
 * memory is not. */
static moiety_status parse_record(json_t **value, const char *text, size_t size, const char *path,
                                  moiety_error *err)
{
    if (json_check_limits(text, size, path, SHORT_JSON, err)) return MOIETY_DAMAGED;
    moiety_status status = json_check_size(text, size, path, SHORT_JSON, err);
    if (status) return status;
    status = json_parse_object(value, text, size, path, SHORT_JSON, err);
    if (status != MOIETY_BAD_INPUT) return status;
    return DAMAGED(err, "%s is damaged: it is not a JSON object", path);
}

moiety_status record_read(checkpoint_record *record, const char *folder, moiety_error *err)
{
    *record = (checkpoint_record){0};
    const file_path path = path_join(folder, RECORD_NAME);
    if (path_is_missing(path.text))
        return DAMAGED(err, "%s is missing, so the checkpoint is damaged", path.text);
    char *text;
    size_t size;
    json_t *value = NULL;
    moiety_status status = file_read_all(path.text, SHORT_JSON.bytes, &text, &size, err);
    if (!status) status = parse_record(&value, text, size, path.text, err);
    if (!status) status = record_from_json(record, value, path.text, err);
    if (!status && !matches_own_sum(text, size, json_string_value(json_object_get(value, OWN_SUM))))
        status = DAMAGED(err, "%s is damaged: it does not match its own checksum", path.text);
    if (!status && !stays_inside(json_object_get(value, "checksums")))
        status = DAMAGED(err,
                         "%s is damaged: its list of files is impossible, being empty or leading "
                         "out of the folder",
                         path.text);
    if (!status) record->manifest = json_incref(json_object_get(value, "checksums"));
    json_decref(value);
    free(text);
    return status;
}

void record_free(checkpoint_record *record)
{
    json_decref(record->settings);
    json_decref(record->manifest);
    *record = (checkpoint_record){0};
}

moiety_status record_freeze(const checkpoint_record *record, text_list *globs, moiety_error *err)
{
    const json_t *list = json_object_get(record->settings, FREEZE_KEY);
    moiety_status status = MOIETY_OK;
    for (size_t i = 0; !status && i < json_array_size(list); i++) {
        const char *glob = json_string_value(json_array_get(list, i));
        if (glob) status = text_list_add(globs, err, "%s", glob);
    }
    return status;
}

moiety_status record_write(const checkpoint_record *record, json_t *manifest, const char *folder,
                           moiety_error *err)
{
    json_t *value = record_to_json(record);
    moiety_status status = manifest_complete(manifest, folder, err);
    json_put(value, "checksums", json_incref(manifest), &status, err);
    json_put(value, OWN_SUM, json_string(BLANK_SUM), &status, err);
    char *text = status ? NULL : json_file_text(value);
    json_decref(value);
    if (!text) return status ? status : FAIL_MEMORY(err);

    const size_t size = strlen(text);
    const short_text sum = checksum_text(file_sum_of(text, size));
    memcpy(strstr(strstr(text, "\n  \"" OWN_SUM "\""), BLANK_SUM), sum.text, SUM_DIGITS);
    status = file_write_all(path_join(folder, RECORD_NAME).text, text, size, err);
    free(text);
    return status;
}
