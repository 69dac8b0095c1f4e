/* Generates a completion for each record of some files, and delivers them in the records' order.
 *
 * The files are read twice. The first pass checks every record and finds the longest prompt. The
 * second keeps only a window of records in memory, from the oldest that is not delivered yet. */
#include "base/checksum.h"
#include "base/float_mode.h"
#include "data/file_list.h"
#include "formats/data_paths.h"
#include "infer/generate.h"
#include "infer/prompt_encoder.h"
#include "records/record_reader.h"

#include <stdlib.h>
#include <sys/stat.h>

enum {
    DEFAULT_BATCH = 32,
    MAX_BATCH = 1024,
    /* While a long completion holds back the later ones, each other place in the batch can finish
     * about this many records. */
    WINDOW_PER_SEQUENCE = 64,
};

typedef struct {
    encoded_prompt prompt;
    random_key key;
    byte_buffer ids;
    moiety_finish finish;
    int64_t cached_tokens;
} pending_record;

typedef struct {
    const moiety_data_options *options;
    const moiety_sampling *sampling;
    moiety_completion_callback emit;
    fenv_t caller_fenv;
    text_list paths;
    uint64_t *versions; /* of each file, before the first pass */
    prompt_encoder encoder;
    int64_t total, longest; /* the number of records, and the tokens of the longest prompt */

    generation generation;
    record_reader reader;
    token_stream stream;
    json_object *times_read; /* when sampling: for each prompt's checksum, its records so far */
    pending_record *window;  /* Record n is at n % window_size. */
    int64_t window_size;
    int64_t read, started, delivered; /* counts of records */
    bool stopped;                     /* The callback has returned false. */
} records_job;

static int64_t length_of(const encoded_prompt *prompt)
{
    return (int64_t)(prompt->ids.size / sizeof(int32_t));
}

static void note(const records_job *j, const char *text)
{
    if (text && j->options->note) j->options->note(j->options->user, text);
}

/* After the last record, `reader->record` is NULL. */
static moiety_status read_prompt(records_job *j, record_reader *reader, encoded_prompt *prompt,
                                 moiety_error *err)
{
    moiety_status status = record_reader_next(reader, err);
    if (status || !reader->record) return status;
    status = prompt_encode(&j->encoder, reader->record, reader->json, prompt, err);
    if (status) record_reader_blame(reader, err);
    return status;
}

/* ---- The first pass ---- */

static bool is_empty_file(const char *path)
{
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISREG(facts.st_mode) && facts.st_size == 0;
}

/* An empty file is left out, because it may be the one that the completions are about to fill. */
static moiety_status list_files(records_job *j, const text_list *patterns, moiety_error *err)
{
    text_list notes = {0}, all = {0};
    moiety_status status = data_files_list(&all, patterns, data_paths_expand_held_out, &notes, err);
    for (size_t i = 0; i < notes.count; i++) note(j, notes.items[i]);
    if (!status && !(j->versions = calloc(all.count, sizeof *j->versions)))
        status = FAIL_MEMORY(err);
    for (size_t i = 0; !status && i < all.count; i++) {
        if (is_empty_file(all.items[i]) && (j->paths.count || i + 1 < all.count)) continue;
        j->versions[j->paths.count] = path_version(all.items[i]);
        status = text_list_add(&j->paths, err, "%s", all.items[i]);
    }
    text_list_clear(&notes);
    text_list_clear(&all);
    return status;
}

static moiety_status check_records(records_job *j, moiety_error *err)
{
    record_reader reader = {&j->paths, &j->encoder.columns};
    encoded_prompt prompt = {0};
    bool has_plain_prompts = false;
    moiety_status status;
    while (!(status = read_prompt(j, &reader, &prompt, err)) && reader.record) {
        j->total++;
        j->longest = max_i64(j->longest, length_of(&prompt));
        has_plain_prompts |= !prompt.is_conversation;
    }
    encoded_prompt_free(&prompt);
    record_reader_close(&reader);
    if (!status && j->total == 0)
        status = REFUSE(err, "%s has no records; give a file that has some", j->paths.items[0]);
    if (!status) status = column_map_check_used(&j->encoder.columns, j->encoder.mapped, err);
    if (status) return status;
    note(j, prompt_encoder_note(&j->encoder));
    if (j->encoder.passed_over) {
        moiety_error text;
        error_set(&text,
                  "the column \"%s\" is ignored in records that have another kind of prompt "
                  "too; --columns can choose it",
                  column_names[j->encoder.passed_over]);
        note(j, text.message);
    }
    if (has_plain_prompts && j->encoder.records.chat)
        note(j, "a prompt that is a string is continued without the chat template; to make it a "
                "user's message, map its column as with `--columns '{instruction: prompt}'`");
    return MOIETY_OK;
}

/* ---- The second pass ---- */

static pending_record *record_at(const records_job *j, int64_t number)
{
    return &j->window[number % j->window_size];
}

/* A sample depends on the prompt and not on its place in the file. A prompt that is repeated gets
 * another sample each time. */
static random_key next_key(const records_job *j, const encoded_prompt *prompt)
{
    const uint64_t sum = checksum_of(prompt->ids.bytes, prompt->ids.size, 0);
    const short_text name = checksum_text(sum);
    const int64_t earlier = json_as_int(json_object_object_get(j->times_read, name.text));
    json_object_object_add(j->times_read, name.text, json_object_new_int64(earlier + 1));
    return random_key_at(sampling_key(j->sampling->seed, 0), sum, (uint64_t)earlier);
}

static moiety_status read_next(records_job *j, moiety_error *err)
{
    pending_record *r = record_at(j, j->read++);
    encoded_prompt *prompt = &r->prompt;
    const moiety_status status = read_prompt(j, &j->reader, prompt, err);
    if (!status && j->sampling->temperature > 0) r->key = next_key(j, prompt);
    if (status) return status;
    const size_t file = j->reader.opened - 1;
    if (j->reader.record && length_of(prompt) <= j->longest &&
        path_version(j->paths.items[file]) == j->versions[file])
        return MOIETY_OK;
    return FAIL(err, MOIETY_IO_FAILED, "%s has changed while it was read; run the command again",
                j->reader.part.path);
}

/* Starts the next records, as long as the decoder and the window have room. */
static moiety_status fill_batch(records_job *j, moiety_error *err)
{
    batch_decoder *d = &j->generation.decoder;
    for (; j->started < min_i64(j->total, j->delivered + j->window_size); j->started++) {
        moiety_status status = j->read == j->started ? read_next(j, err) : MOIETY_OK;
        if (status) return status;
        pending_record *r = record_at(j, j->started);
        const decode_request request = {.prompt = (const int32_t *)r->prompt.ids.bytes,
                                        .length = length_of(&r->prompt),
                                        .sampling = *j->sampling,
                                        .key = r->key,
                                        .stop_id = prompt_stop_id(&j->encoder, &r->prompt),
                                        .tag = j->started};
        if (j->sampling->max_tokens == 0)
            r->finish = MOIETY_FINISHED_BY_LENGTH;
        else if (!batch_decoder_has_room(d, &request))
            break;
        else if ((status = batch_decoder_add(d, &request, err)))
            return status;
    }
    return MOIETY_OK;
}

static moiety_status decode_step(records_job *j, moiety_error *err)
{
    const batch_decoder *d = &j->generation.decoder;
    moiety_status status = generation_step(&j->generation, err);
    for (const decoded_token *t = d->tokens; !status && t < d->tokens + d->token_count; t++) {
        pending_record *r = record_at(j, t->tag);
        r->finish = t->finish;
        r->cached_tokens = t->cached_tokens;
        if (t->finish != MOIETY_FINISHED_BY_EOS) buffer_add(&r->ids, &t->id, sizeof t->id);
        status = buffer_status(&r->ids, err);
    }
    return status;
}

static void clear_record(pending_record *r)
{
    encoded_prompt_free(&r->prompt);
    buffer_free(&r->ids);
    *r = (pending_record){0};
}

/* An answer in a conversation is a text of its own, which does not continue the prompt's. */
static moiety_status deliver(records_job *j, pending_record *r, moiety_error *err)
{
    const encoded_prompt *prompt = &r->prompt;
    moiety_completion completion = {.prompt = prompt->text.bytes,
                                    .prompt_size = prompt->text.size,
                                    .finish = r->finish,
                                    .prompt_tokens = length_of(prompt),
                                    .cached_tokens = r->cached_tokens};
    moiety_status status = token_stream_begin(
        &j->stream, encoder_codec(j->encoder.records.text), (const int32_t *)prompt->ids.bytes,
        prompt->is_conversation ? 0 : (size_t)length_of(prompt), err);
    for (size_t i = 0; !status && i < r->ids.size / sizeof(int32_t); i++)
        status = token_stream_add(&j->stream, ((const int32_t *)r->ids.bytes)[i], err);
    if (!status) status = token_stream_end(&j->stream, &completion, err);
    if (status) return status;
    j->delivered++;
    float_mode_restore(&j->caller_fenv);
    j->stopped = !j->emit(j->options->user, &completion);
    /* Records that have finished together count at once, so that a rate can be estimated. */
    if (j->options->progress && !record_at(j, j->delivered)->finish)
        j->options->progress(j->options->user, j->delivered, j->total);
    j->caller_fenv = float_mode_pin();
    clear_record(r);
    return MOIETY_OK;
}

static moiety_status generate_all(records_job *j, moiety_model *m, int64_t slots, moiety_error *err)
{
    j->reader = (record_reader){&j->paths, &j->encoder.columns};
    j->window_size = slots * WINDOW_PER_SEQUENCE;
    j->window = calloc((size_t)j->window_size, sizeof *j->window);
    if (!j->window) return FAIL_MEMORY(err);
    j->times_read = json_object_new_object();
    const int64_t positions = j->longest + min_i64(j->sampling->max_tokens, MAX_POSITIONS);
    moiety_status status =
        generation_open(&j->generation, m, slots, positions,
                        "use a smaller batch, shorter prompts or fewer new tokens", err);
    while (!status && !j->stopped && j->delivered < j->total) {
        pending_record *oldest = record_at(j, j->delivered);
        if (oldest->finish) {
            status = deliver(j, oldest, err);
            continue;
        }
        status = fill_batch(j, err);
        if (!status && j->generation.decoder.active_count) status = decode_step(j, err);
    }
    for (int64_t i = 0; i < j->window_size; i++) clear_record(&j->window[i]);
    free(j->window);
    json_object_put(j->times_read);
    generation_close(&j->generation);
    record_reader_close(&j->reader);
    token_stream_free(&j->stream);
    return status;
}

moiety_status moiety_model_generate_records(moiety_model *m, const char *const *data,
                                            size_t data_count, const moiety_data_options *options,
                                            const moiety_sampling *sampling, int64_t batch_size,
                                            moiety_completion_callback emit, moiety_error *err)
{
    moiety_status status = model_require_text(m, err);
    if (!status) status = sampling_check(sampling, err);
    if (status) return status;
    if (data_count == 0) return REFUSE(err, "there is no data; name a file");
    if (batch_size < 0 || batch_size > MAX_BATCH)
        return REFUSE(err, "the batch size is %lld; use 1 to %d", (long long)batch_size, MAX_BATCH);

    records_job j = {
        .options = options, .sampling = sampling, .emit = emit, .caller_fenv = float_mode_pin()};
    status = prompt_encoder_open(&j.encoder, m, options, err);
    if (!status) status = list_files(&j, &(text_list){(char **)data, data_count}, err);
    if (!status) status = check_records(&j, err);
    if (!status)
        status =
            generate_all(&j, m, min_i64(batch_size ? batch_size : DEFAULT_BATCH, j.total), err);
    text_list_clear(&j.paths);
    free(j.versions);
    prompt_encoder_close(&j.encoder);
    float_mode_restore(&j.caller_fenv);
    return status;
}
