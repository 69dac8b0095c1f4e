/* Writing and loading one checkpoint folder. */
#include "checkpoint/checkpoint.h"

#include "base/checksum.h"
#include "base/folder.h"
#include "base/integer.h"
#include "checkpoint/reader.h"
#include "checkpoint/writer.h"
#include "model/config.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FILE_BYTES ((int64_t)1 << 30)

static moiety_status write_record(const char *folder, const checkpoint_contents *contents,
                                  json_t *checksums, moiety_error *err)
{
    const progress at = contents->progress;
    json_t *record = json_pack(
        "{s:s, s:i, s:i, s:I, s:I, s:I, s:I, s:O, s:O}", "program", "moiety", "format_version",
        CHECKPOINT_FORMAT, "numerics_version", NUMERICS_VERSION, "step", (json_int_t)at.step,
        "data_position", (json_int_t)at.position, "updates",
        (json_int_t)contents->optimizer->updates, "skipped_in_a_row",
        (json_int_t)at.skipped_in_a_row, "settings", contents->settings, "checksums", checksums);
    const moiety_status status =
        record ? json_write_file(record, path_join(folder, "trainer.json").text, err)
               : FAIL_MEMORY(err);
    json_decref(record);
    return status;
}

static moiety_status write_small_files(const char *folder, const checkpoint_contents *contents,
                                       json_t *checksums, moiety_error *err)
{
    const file_path moments = path_join(folder, "optimizer");
    moiety_status status =
        json_write_file(contents->config, path_join(folder, "config.json").text, err);
    if (!status && contents->generation)
        status =
            json_write_file(contents->generation, path_join(folder, GENERATION_CONFIG).text, err);
    if (!status) status = tokenizer_write(contents->tokenizer, folder, err);
    if (!status) status = write_record(folder, contents, checksums, err);
    if (!status && path_exists(moments.text)) status = folder_sync(moments.text, err);
    return status ? status : folder_sync(folder, err);
}

moiety_status checkpoint_write(const char *folder, const checkpoint_contents *contents,
                               moiety_error *err)
{
    const optimizer *o = contents->optimizer;
    const mesh *m = &o->shards->net->placement.mesh;
    const int moments = optimizer_moment_count(&o->settings);
    tensor_set sets[1 + MAX_MOMENTS] = {{"model", &o->shards->values}};
    for (int i = 0; i < moments; i++) {
        sets[1 + i].from = &o->moments[i];
        snprintf(sets[1 + i].stem, sizeof sets->stem, "optimizer/%s",
                 optimizer_moment_name(&o->settings, i));
    }
    moiety_status status = MOIETY_OK;
    if (m->rank == 0)
        status = folder_make(moments ? path_join(folder, "optimizer").text : folder, err);
    status = moiety_comm_agree(m->world, status, err);

    json_t *checksums = json_object();
    if (!status) status = write_tensors(folder, sets, 1 + moments, FILE_BYTES, checksums, err);
    if (!status && m->rank == 0) status = write_small_files(folder, contents, checksums, err);
    json_decref(checksums);
    return status;
}

moiety_status checkpoint_read_record(checkpoint_record *record, const char *folder,
                                     moiety_error *err)
{
    *record = (checkpoint_record){0};
    const file_path path = path_join(folder, "trainer.json");
    const moiety_status status = json_read_object(&record->all, path.text, err);
    if (status) return status;
    const char *program = json_string_value(json_object_get(record->all, "program"));
    if (!program || strcmp(program, "moiety") != 0)
        return REFUSE(err, "%s was not written by moiety", path.text);
    const json_int_t format = json_integer_value(json_object_get(record->all, "format_version"));
    if (format > CHECKPOINT_FORMAT)
        return REFUSE(err, "%s is of format %lld, and this version reads up to %d; upgrade moiety",
                      path.text, format, CHECKPOINT_FORMAT);

    json_int_t numerics, step, position, updates, skipped;
    json_error_t problem;
    if (json_unpack_ex(record->all, &problem, 0, "{s:I, s:I, s:I, s:I, s:I, s:o, s:o}",
                       "numerics_version", &numerics, "step", &step, "data_position", &position,
                       "updates", &updates, "skipped_in_a_row", &skipped, "settings",
                       &record->settings, "checksums", &record->checksums) != 0)
        return REFUSE(err, "%s is damaged: %s; restore it from a copy", path.text, problem.text);
    if (step < 0 || position < 0 || position > INT64_MAX / 2 || updates < 0 || updates > step ||
        skipped < 0 || skipped > step)
        return REFUSE(err, "%s is damaged: its counts are impossible; restore it from a copy",
                      path.text);
    record->progress = (progress){step, position, skipped};
    record->updates = updates;
    record->numerics = numerics;
    return MOIETY_OK;
}

static moiety_status verify_file(const char *path, const char *expected, moiety_error *err)
{
    enum { PIECE = 1 << 20 };
    input_file file;
    checksum *sum = checksum_new();
    char *piece = malloc(PIECE);
    moiety_status status = input_open(&file, path, err);
    if (!status && (!sum || !piece)) status = FAIL_MEMORY(err);
    for (int64_t done = 0; !status && done < file.size; done += PIECE) {
        const size_t size = (size_t)min_i64(PIECE, file.size - done);
        status = input_read(&file, done, piece, size, err);
        if (!status) checksum_add(sum, piece, size);
    }
    if (!status && (!expected || strcmp(expected, checksum_text(checksum_value(sum)).text) != 0))
        status = REFUSE(
            err,
            "%s is damaged: it does not match its checksum in trainer.json; restore it from a copy",
            path);
    free(piece);
    checksum_free(sum);
    input_close(&file);
    return status;
}

static moiety_status load_store(const char *folder, const char *stem, const catalog *c,
                                const store *into, moiety_error *err)
{
    tensor_reader reader;
    moiety_status status = reader_open(&reader, folder, stem, c, err);
    if (!status) status = reader_load(&reader, into, err);
    reader_close(&reader);
    return status;
}

moiety_status checkpoint_load(const char *folder, const checkpoint_record *record, optimizer *into,
                              moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    const char *name;
    const json_t *expected;
    const network *net = into->shards->net;
    const mesh *ranks = &net->placement.mesh;
    int number = 0;
    json_object_foreach (record->checksums, name, expected) {
        if (!status && number++ % moiety_comm_size(ranks->world) == ranks->rank)
            status = verify_file(path_join(folder, name).text, json_string_value(expected), err);
    }
    const catalog *c = &net->catalog;
    if (!status) status = load_store(folder, "model", c, &into->shards->values, err);
    for (int m = 0; !status && m < optimizer_moment_count(&into->settings); m++)
        status = load_store(path_join(folder, "optimizer").text,
                            optimizer_moment_name(&into->settings, m), c, &into->moments[m], err);
    into->updates = record->updates;
    return status;
}
