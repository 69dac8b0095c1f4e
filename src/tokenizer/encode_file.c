/* Encodes one file on several threads.
 *
 * The file is divided into chunks at boundaries that depend only on its content. While the other
 * threads encode one batch of chunks, the calling thread delivers the previous batch, reads the
 * next one, and then encodes too. Each chunk stores its own error, so the error that comes first in
 * the file is the one that is reported. */
#include "base/thread_pool.h"
#include "formats/text_file.h"
#include "tokenizer/encoder_internal.h"
#include "tokenizer/unicode.h"

#include <stdlib.h>

enum { CHUNK_BYTES = 32 << 10, CHUNKS_PER_THREAD = 16, MAX_CHUNK_BYTES = 256 << 20 };

typedef struct {
    line_kind kind;
    int64_t line;
    size_t count, prompt_count; /* the numbers of ids in the record and in its prompt */
} record_entry;

typedef struct {
    byte_buffer text, ids;
    byte_buffer records; /* `records` is an array of record_entry. */
    int continued_steps; /* The boundary before the chunk supplies this count. */
    bool is_first, is_last;
    int64_t line;        /* `line` is the line number at the start of the chunk. */
    int64_t file_offset; /* Reading the chunk advanced the file on disk to this offset. */
    moiety_status status;
    moiety_error error;
} chunk;

typedef struct {
    chunk *chunks;
    int count;
} chunk_batch;

typedef struct {
    text_encoder *encoder;
    const id_receiver *receiver;
    const char *path;
    text_file file;
    /* `pending` holds text from the file. Its bytes from `consumed` on are not in a chunk yet. */
    byte_buffer pending;
    size_t consumed;
    int continued_steps;
    int64_t line;
    bool started, ended;
    record_entry first_record;
} file_stream;

/* ---- Reading ---- */

/* Returns the first chunk boundary at or after `from`. Raw bytes can be divided anywhere, and JSON
 * Lines after any line. */
static chunk_boundary find_boundary(const file_stream *s, const char *text, size_t size,
                                    size_t from)
{
    if (from >= size) return (chunk_boundary){0};
    if (s->file.raw) return (chunk_boundary){from};
    if (s->file.records) {
        const char *newline = memchr(text + from, '\n', size - from);
        return (chunk_boundary){newline ? (size_t)(newline - text) + 1 : 0};
    }
    const text_codec *c = s->encoder->codec;
    for (;;) {
        const chunk_boundary boundary = find_chunk_boundary(
            &c->preprocessing, &c->model, s->encoder->thread_scratch[0]->matcher, text, size, from);
        if (!ends_with_suffix_token(s->encoder, (text_span){text, boundary.offset}))
            return boundary;
        from = (size_t)(skip_white_space(text + boundary.offset, text + size) - text) + 1;
    }
}

/* Rejects text without a chunk boundary before it grows past the limit or the free memory. */
static moiety_status check_pending_size(const file_stream *s, moiety_error *err)
{
    const bool long_line = s->file.records && s->pending.size > CHUNK_BYTES &&
                           !memchr(s->pending.bytes, '\n', CHUNK_BYTES);
    if (long_line && json_line_check_start(s->pending.bytes, CHUNK_BYTES, err)) {
        error_prefix(err, "%s:%lld", s->path, (long long)s->line);
        return MOIETY_BAD_INPUT;
    }
    const char *hint = s->file.records ? "split it into several records, each on a line of its own"
                                       : "split it into records of JSON Lines";
    const char *what =
        s->file.records ? "this line" : "the text from here to the next possible chunk boundary";
    /* The factor 12 covers the chunk's copy of the text, its ids, and the spare capacity of
     * both. */
    const moiety_status status = s->pending.size > MAX_CHUNK_BYTES
                                     ? REFUSE(err, "%s is longer than the limit of %d MiB; %s",
                                              what, MAX_CHUNK_BYTES >> 20, hint)
                                     : require_room(what, 12 * (double)s->pending.size, hint, err);
    if (status) error_prefix(err, "%s:%lld", s->path, (long long)s->line);
    return status;
}

static moiety_status read_chunk(file_stream *s, chunk *c, moiety_error *err)
{
    chunk_boundary boundary;
    for (size_t from = CHUNK_BYTES;;) {
        const size_t size = s->pending.size - s->consumed;
        boundary = find_boundary(s, s->pending.bytes + s->consumed, size, from);
        if (boundary.offset || s->file.ended) break;
        if (size > from) from = size;
        buffer_drop(&s->pending, s->consumed);
        s->consumed = 0;
        moiety_status status = check_pending_size(s, err);
        if (!status) status = text_file_read(&s->file, &s->pending, err);
        if (status) return status;
    }
    const bool used_matcher = s->encoder->codec && !s->file.records;
    if (used_matcher &&
        matcher_status(s->encoder->thread_scratch[0]->matcher, NULL) == MOIETY_NO_MEMORY)
        return FAIL_MEMORY(err);
    c->is_last = boundary.offset == 0;
    buffer_add(&c->text, s->pending.bytes + s->consumed,
               c->is_last ? s->pending.size - s->consumed : boundary.offset);
    s->consumed += c->text.size;
    s->continued_steps = boundary.continued_steps;
    if (!s->file.raw) s->line += count_newlines(c->text.bytes, c->text.size);
    c->file_offset = s->file.source.offset;
    return buffer_status(&c->text, err);
}

static void clear_chunk(chunk *c)
{
    buffer_free(&c->text);
    buffer_free(&c->ids);
    buffer_free(&c->records);
}

/* A batch holds fewer chunks if they are large, to bound its memory. */
static void read_batch(file_stream *s, chunk_batch *batch, int threads)
{
    const int max_chunks = threads * CHUNKS_PER_THREAD;
    size_t bytes = 0;
    for (batch->count = 0; !s->ended && batch->count < max_chunks; batch->count++) {
        if (batch->count >= threads && bytes > (size_t)max_chunks * 2 * CHUNK_BYTES) break;
        chunk *c = &batch->chunks[batch->count];
        clear_chunk(c);
        c->is_first = !s->started;
        c->continued_steps = s->continued_steps;
        c->line = s->line;
        c->status = read_chunk(s, c, &c->error);
        s->started = true;
        s->ended = c->status || c->is_last;
        bytes += c->text.size;
    }
}

/* ---- Encoding ---- */

static moiety_status encode_lines(const file_stream *s, encode_scratch *scratch, chunk *c,
                                  moiety_error *err)
{
    int64_t line = c->line;
    for (size_t at = 0, size; at < c->text.size; at += size + 1, line++) {
        char *start = c->text.bytes + at;
        const char *newline = memchr(start, '\n', c->text.size - at);
        size = newline ? (size_t)(newline - start) : c->text.size - at;
        line_record record;
        moiety_status status = json_line_read(&record, start, size, err);
        if (!status && record.kind == LINE_BLANK) continue;
        if (!status && s->encoder->eos_id == NO_ID)
            status = REFUSE(
                err,
                "records need an EOS token, and the tokenizer names none; put a "
                "tokenizer_config.json with {\"eos_token\": \"...\"} beside its tokenizer.json");
        const size_t before = c->ids.size;
        record_entry entry = {record.kind, line};
        if (!status) entry.prompt_count = encode_record(s->encoder, scratch, &record, &c->ids);
        if (!status) status = encode_scratch_status(scratch, &c->ids, err);
        if (status) {
            error_prefix(err, "%s:%lld", s->path, (long long)line);
            return status;
        }
        entry.count = (c->ids.size - before) / sizeof(int32_t);
        buffer_add(&c->records, &entry, sizeof entry);
    }
    return MOIETY_OK;
}

static void encode_chunk(const file_stream *s, encode_scratch *scratch, chunk *c)
{
    if (c->status) return;
    text_piece piece = {c->text.bytes, c->text.size, .continued_steps = c->continued_steps};
    if (c->is_first && !s->file.raw) piece = piece_from_text(piece.text, piece.size);
    buffer_reserve(&c->ids, CHUNK_BYTES);
    encode_scratch_reset(scratch);
    if (s->file.records) {
        c->status = encode_lines(s, scratch, c, &c->error);
    } else {
        encode_text_chunk(s->encoder, scratch, piece, c->is_first, c->is_last, &c->ids);
        c->status = encode_scratch_status(scratch, &c->ids, &c->error);
        if (c->status) error_prefix(&c->error, "%s:%lld", s->path, (long long)c->line);
    }
    if (!c->ids.failed && !c->records.failed) return;
    c->records.size = 0;
    c->status = FAIL_MEMORY(&c->error);
}

/* ---- Delivering ---- */

static moiety_status check_record_kind(file_stream *s, const record_entry *record,
                                       moiety_error *err)
{
    static const char *const keys[] = {
        [LINE_TEXT] = "\"text\"", [LINE_PROMPT] = "\"prompt\" and \"completion\""};
    if (s->first_record.kind == LINE_BLANK) s->first_record = *record;
    if (record->kind == s->first_record.kind) return MOIETY_OK;
    return REFUSE(err,
                  "%s:%lld: this record has %s, but the record on line %lld has %s; use only "
                  "one kind of record in a file",
                  s->path, (long long)record->line, keys[record->kind],
                  (long long)s->first_record.line, keys[s->first_record.kind]);
}

static moiety_status deliver_chunk(file_stream *s, const chunk *c, moiety_error *err)
{
    const id_receiver *receiver = s->receiver;
    const int32_t *ids = (const int32_t *)c->ids.bytes;
    const record_entry *records = (const record_entry *)c->records.bytes;
    moiety_status status = MOIETY_OK;
    for (size_t i = 0, at = 0; !status && i < c->records.size / sizeof *records; i++) {
        const record_entry *r = &records[i];
        const encoded_ids record = {ids + at, (int64_t)r->count, true, (int64_t)r->prompt_count,
                                    r->line};
        status = check_record_kind(s, r, err);
        if (!status && r->kind == LINE_PROMPT)
            status = receiver->on_ids(receiver->user, &record, err);
        at += r->count;
    }
    if (!status && c->status) status = FAIL(err, c->status, "%s", c->error.message);
    if (!status && c->ids.size && s->first_record.kind != LINE_PROMPT)
        status = receiver->on_ids(receiver->user,
                                  &(encoded_ids){ids, (int64_t)(c->ids.size / sizeof *ids)}, err);
    if (!status && receiver->on_progress)
        receiver->on_progress(receiver->user, c->file_offset, s->file.source.file.size);
    return status;
}

typedef struct {
    file_stream *stream;
    /* `current` is being encoded. `other` is delivered, and then refilled from the file. */
    chunk_batch *current, *other;
    int threads;
    /* `next_chunk` is the index of the next chunk of `current` to encode. */
    _Atomic int next_chunk;
    moiety_status status;
    moiety_error *err;
} batch_task;

static void encode_batch(void *argument, int thread)
{
    batch_task *t = argument;
    file_stream *s = t->stream;
    for (int i = 0; thread == 0 && !t->status && i < t->other->count; i++)
        t->status = deliver_chunk(s, &t->other->chunks[i], t->err);
    if (thread == 0 && !t->status) read_batch(s, t->other, t->threads);
    for (int i; (i = t->next_chunk++) < t->current->count;)
        encode_chunk(s, s->encoder->thread_scratch[thread], &t->current->chunks[i]);
}

static moiety_status run_batches(file_stream *s, chunk_batch batches[2], int threads,
                                 moiety_error *err)
{
    thread_pool *pool;
    moiety_status status = thread_pool_open(&pool, threads, err);
    if (!status) read_batch(s, &batches[0], threads);
    for (int parity = 0; !status && batches[0].count + batches[1].count > 0; parity = !parity) {
        batch_task task = {s, &batches[parity], &batches[!parity], threads, .err = err};
        if (task.current->count > 1)
            thread_pool_run(pool, encode_batch, &task);
        else
            encode_batch(&task, 0);
        status = task.status;
    }
    thread_pool_close(pool);
    return status;
}

moiety_status encoder_stream(text_encoder *e, const char *path, int threads,
                             const id_receiver *receiver, moiety_error *err)
{
    const size_t batch_capacity = (size_t)threads * CHUNKS_PER_THREAD;
    file_stream s = {e, receiver, path, .line = 1};
    chunk *chunks = calloc(2 * batch_capacity, sizeof *chunks);
    moiety_status status = chunks && buffer_reserve(&s.pending, CHUNK_BYTES)
                               ? encoder_reserve_scratch(e, threads, err)
                               : FAIL_MEMORY(err);
    if (!status) status = text_file_open(&s.file, path, !e->codec, err);
    if (!status)
        status =
            run_batches(&s, (chunk_batch[]){{chunks}, {chunks + batch_capacity}}, threads, err);
    for (size_t i = 0; chunks && i < 2 * batch_capacity; i++) clear_chunk(&chunks[i]);
    free(chunks);
    buffer_free(&s.pending);
    text_file_close(&s.file);
    return status;
}
