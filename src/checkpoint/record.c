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

json_object *record_to_json(const checkpoint_record *r)
{
    return JSON_OBJECT({"program", json_object_new_string("moiety")},
                       {"format_version", json_object_new_int64(CHECKPOINT_FORMAT)},
                       {"numerics_version", json_object_new_int64(r->numerics)},
                       {"data_version", json_object_new_int64(r->data_version)},
                       {"step", json_object_new_int64(r->progress.step)},
                       {"steps", json_object_new_int64(r->steps)},
                       {"data_position", json_object_new_int64(r->progress.position)},
                       {"updates", json_object_new_int64(r->updates)},
                       {"skipped_in_a_row", json_object_new_int64(r->progress.skipped_in_a_row)},
                       {"settings", json_copy(r->settings)});
}

moiety_status record_from_json(checkpoint_record *record, json_object *value, const char *place,
                               moiety_error *err)
{
    *record = (checkpoint_record){0};
    const char *program = json_as_string(json_object_object_get(value, "program"));
    if (!program || strcmp(program, "moiety") != 0)
        return DAMAGED(err, "%s is damaged, or was not written by moiety", place);
    const int64_t format = json_as_int(json_object_object_get(value, "format_version"));
    if (format > CHECKPOINT_FORMAT)
        return REFUSE(err, "%s is of format %lld, and this version reads up to %d; upgrade moiety",
                      place, (long long)format, CHECKPOINT_FORMAT);

    int64_t numerics = 0, step = 0, steps = 0, position = 0, updates = 0, skipped = 0;
    json_object *settings = json_object_object_get(value, "settings");
    const struct {
        const char *key;
        int64_t *into;
    } counts[] = {
        {"numerics_version", &numerics}, {"step", &step},       {"steps", &steps},
        {"data_position", &position},    {"updates", &updates}, {"skipped_in_a_row", &skipped}};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        const json_object *count = json_object_object_get(value, counts[i].key);
        if (!json_object_is_type(count, json_type_int))
            return DAMAGED(err, "%s is damaged: it has no whole number for %s", place,
                           counts[i].key);
        *counts[i].into = json_as_int(count);
    }
    if (format < 1 || step < 0 || position < 0 || position > INT64_MAX / 2 || updates < 0 ||
        updates > step || skipped < 0 || skipped > step ||
        !json_object_is_type(settings, json_type_object))
        return DAMAGED(err, "%s is damaged: its values are impossible", place);
    *record = (checkpoint_record){
        {step, position, skipped}, steps, updates, numerics, json_object_get(settings)};
    record->data_version = max_i64(json_as_int(json_object_object_get(value, "data_version")), 1);
    return MOIETY_OK;
}

/* Works on the file's bytes, so that no failure of the parser can be taken for damage. */
static bool matches_own_sum(char *text, size_t size)
{
    static const char key[] = "\"" OWN_SUM "\"";
    char *after_key = strstr(text, key),
         *quote = after_key ? strchr(after_key + strlen(key), '"') : NULL;
    if (!quote || strlen(quote + 1) < SUM_DIGITS) return false;
    char *digits = quote + 1, stored[SUM_DIGITS];
    memcpy(stored, digits, SUM_DIGITS);
    memset(digits, '0', SUM_DIGITS);
    return memcmp(stored, checksum_text(file_sum_of(text, size)).text, SUM_DIGITS) == 0;
}

static bool stays_inside(json_object *manifest)
{
    const char *name;
    const json_object *entry;
    JSON_FOREACH (manifest, name, entry) {
        if (name[0] == '/' || name[0] == '.' || strstr(name, "/.") || strstr(name, "//") ||
            !*name || strlen(name) > NAME_MAX)
            return false;
    }
    return json_key_count(manifest) > 0;
}

/* Refuses a file that fails its checksum. A later format might define that checksum in another way,
 * and is not damage. */
static moiety_status refuse_mismatch(const char *text, size_t size, const char *path,
                                     moiety_error *err)
{
    json_object *value;
    checkpoint_record record;
    if (json_parse_object(&value, text, size, path, SHORT_JSON, NULL) == MOIETY_NO_MEMORY)
        return FAIL_MEMORY(err);
    const bool is_later = record_from_json(&record, value, path, err) == MOIETY_BAD_INPUT;
    record_free(&record);
    json_object_put(value);
    return is_later ? MOIETY_BAD_INPUT
                    : DAMAGED(err, "%s is damaged: it does not match its own checksum", path);
}

moiety_status record_read(checkpoint_record *record, const char *folder, moiety_error *err)
{
    *record = (checkpoint_record){0};
    const file_path path = path_join(folder, RECORD_NAME);
    if (path_is_missing(path.text))
        return DAMAGED(err, "%s is missing, so the checkpoint is damaged", path.text);
    char *text;
    size_t size;
    json_object *value = NULL;
    moiety_status status = file_read_all(path.text, SHORT_JSON.bytes, &text, &size, err);
    if (!status && !matches_own_sum(text, size))
        status = refuse_mismatch(text, size, path.text, err);
    if (!status) status = json_parse_object(&value, text, size, path.text, SHORT_JSON, err);
    if (!status) status = record_from_json(record, value, path.text, err);
    if (!status && !stays_inside(json_object_object_get(value, "checksums")))
        status = DAMAGED(err,
                         "%s is damaged: its list of files is impossible, being empty or leading "
                         "out of the folder",
                         path.text);
    if (!status) record->manifest = json_object_get(json_object_object_get(value, "checksums"));
    json_object_put(value);
    free(text);
    return status;
}

void record_free(checkpoint_record *record)
{
    json_object_put(record->settings);
    json_object_put(record->manifest);
    *record = (checkpoint_record){0};
}

moiety_status record_freeze(const checkpoint_record *record, text_list *globs, moiety_error *err)
{
    const json_object *list = json_object_object_get(record->settings, FREEZE_KEY);
    moiety_status status = MOIETY_OK;
    for (size_t i = 0; !status && i < json_item_count(list); i++) {
        const char *glob = json_as_string(json_item(list, i));
        if (glob) status = text_list_add(globs, err, "%s", glob);
    }
    return status;
}

moiety_status record_write(const checkpoint_record *record, json_object *manifest,
                           const char *folder, moiety_error *err)
{
    json_object *value = record_to_json(record);
    moiety_status status = manifest_complete(manifest, folder, err);
    json_object_object_add(value, "checksums", json_object_get(manifest));
    json_object_object_add(value, OWN_SUM, json_object_new_string(BLANK_SUM));
    char *text = status ? NULL : json_file_text(value);
    json_object_put(value);
    if (!text) return status ? status : FAIL_MEMORY(err);

    const size_t size = strlen(text);
    const short_text sum = checksum_text(file_sum_of(text, size));
    memcpy(strstr(strstr(text, "\n  \"" OWN_SUM "\""), BLANK_SUM), sum.text, SUM_DIGITS);
    status = file_write_all(path_join(folder, RECORD_NAME).text, text, size, err);
    free(text);
    return status;
}
