/* Computing the fingerprint of the training data as data versions 1 to 3 define it. */
#include "train/data_migration.h"

#include "base/checksum.h"

#include <stdlib.h>

#define KEY "data.train"

enum { PIECE = 4096, FIRST_POLYNOMIAL_VERSION = 4 };

static moiety_status checksum_ids(uint64_t *value, const corpus *c, const part_list *list,
                                  moiety_error *err)
{
    checksum *sum = checksum_new();
    if (!sum) return FAIL_MEMORY(err);
    mapped_reader reader = {0};
    for (size_t p = 0; p < list->part_count; p++) {
        const corpus_part *part = &list->parts[p];
        for (int64_t done = 0; done < part->layout.count && !reader.status; done += PIECE) {
            int32_t ids[PIECE];
            const int64_t count = min_i64(PIECE, part->layout.count - done);
            corpus_read_part(c, part, &reader, done, count, ids);
            for (int64_t i = 0; i < count; i++) ids[i] = plain_id(ids[i]);
            checksum_add(sum, ids, (size_t)count * sizeof *ids);
        }
    }
    *value = checksum_value(sum);
    checksum_free(sum);
    return mapped_reader_close(&reader, err);
}

/* Appends each example's position among all the examples' ids, its length and its prompt's. */
static moiety_status list_examples(byte_buffer *out, const corpus *c, moiety_error *err)
{
    mapped_reader index_reader = {0}, reader = {0};
    int64_t ids_before = 0;
    for (size_t p = 0; p < c->examples.part_count; p++) {
        const corpus_part *part = &c->examples.parts[p], *found;
        for (int64_t i = 0; i < part->count; i++) {
            const example e = corpus_find_example(c, &index_reader, part->first + i, &found);
            int64_t prompt = 0;
            for (int32_t id; prompt < e.count; prompt++) {
                corpus_read_part(c, part, &reader, e.first + prompt, 1, &id);
                if (id >= 0) break;
            }
            const int64_t entry[] = {ids_before + e.first, e.count, prompt};
            buffer_add(out, entry, sizeof entry);
        }
        ids_before += part->layout.count;
    }
    const moiety_status index_status = mapped_reader_close(&index_reader, err),
                        status = mapped_reader_close(&reader, err);
    return status ? status : index_status ? index_status : buffer_status(out, err);
}

static moiety_status describe(byte_buffer *text, const corpus *c, moiety_error *err)
{
    uint64_t sum = 0;
    byte_buffer examples = {0};
    moiety_status status = checksum_ids(&sum, c, &c->stream, err);
    buffer_format(text, "%lld tokens, checksum %s", (long long)c->stream.length,
                  checksum_text(sum).text);
    if (!status) status = checksum_ids(&sum, c, &c->examples, err);
    if (!status) status = list_examples(&examples, c, err);
    if (!status && c->examples.length)
        buffer_format(text, "; %lld examples, checksum %s", (long long)c->examples.length,
                      checksum_text(checksum_of(examples.bytes, examples.size, sum)).text);
    buffer_free(&examples);
    return status ? status : buffer_status(text, err);
}

moiety_status migrate_settings(json_object **settings, const checkpoint_record *record,
                               const run_inputs *in, const json_object *fingerprint,
                               moiety_error *err)
{
    *settings = json_copy(record->settings);
    const corpus *c = in->train.corpora;
    const char *saved = json_as_string(json_object_object_get(*settings, KEY));
    if (record->data_version >= FIRST_POLYNOMIAL_VERSION || !saved || in->train.count > 1 ||
        c->images.count || strtoll(saved, NULL, 10) != c->stream.length)
        return MOIETY_OK;
    byte_buffer text = {0};
    const moiety_status status = describe(&text, c, err);
    if (!status && strcmp(text.bytes, saved) == 0)
        json_object_object_add(*settings, KEY, json_copy(json_object_object_get(fingerprint, KEY)));
    buffer_free(&text);
    return status;
}
