/* Streaming one file through all threads.
 *
 * The file is cut into chunks, at places that depend on nothing but its content. While the threads
 * encode one batch of chunks, the caller's thread first hands over the last batch and reads the
 * next. A failure travels with its chunk, so the first in the file is the one reported. */
#include "base/thread_pool.h"
#include "formats/text_file.h"
#include "tokenizer/rules.h"
#include "tokenizer/unicode.h"

#include <stdlib.h>

enum { CHUNK_BYTES = 32 << 10, CHUNKS_PER_THREAD = 16, LARGEST_CHUNK = 256 << 20 };

typedef struct {
    line_kind kind;
    int64_t line;
    size_t count, prompt_count; /* of ids */
} record_entry;

typedef struct {
    byte_buffer text, ids;
    byte_buffer records; /* of record_entry */
    int depth;           /* of the cut before it */
    bool first, last;
    int64_t line;   /* at its start */
    int64_t stored; /* how much of the file had been read */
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
    byte_buffer pending; /* read, and not yet in a chunk from `taken` on */
    size_t taken;
    int depth;
    int64_t line;
    bool started, ended;
    record_entry first_record;
} file_stream;

/* ---- Reading ---- */

/* The first cut from `from` on: anywhere in bytes, and after a line in records. */
static text_cut find_cut(const file_stream *s, const char *text, size_t size, size_t from)
{
    if (from >= size) return (text_cut){0};
    if (s->file.raw) return (text_cut){from};
    if (s->file.records) {
        const char *newline = memchr(text + from, '\n', size - from);
        return (text_cut){newline ? (size_t)(newline - text) + 1 : 0};
    }
    const text_codec *c = s->encoder->codec;
    for (;;) {
        const text_cut cut = stages_find_cut(&c->stages, &c->model, s->encoder->benches[0]->matcher,
                                             text, size, from);
        if (!ends_with_trailing_token(s->encoder, (text_span){text, cut.at})) return cut;
        from = (size_t)(skip_white_space(text + cut.at, text + size) - text) + 1;
    }
}

static moiety_status check_uncut(const file_stream *s, moiety_error *err)
{
    const bool long_line = s->file.records && s->pending.size > CHUNK_BYTES &&
                           !memchr(s->pending.bytes, '\n', CHUNK_BYTES);
    if (long_line && json_line_check_start(s->pending.bytes, CHUNK_BYTES, err)) {
        error_prefix(err, "%s:%lld", s->path, (long long)s->line);
        return MOIETY_BAD_INPUT;
    }
    const char *fix = s->file.records ? "split it into several records, each on a line of its own"
                                      : "split it into records of JSON Lines";
    const char *what = s->file.records ? "this line" : "the text that is one piece from here on";
    /* Its copy, its ids, and the room that each grows into. */
    const moiety_status status = s->pending.size > LARGEST_CHUNK
                                     ? REFUSE(err, "%s is longer than the limit of %d MiB; %s",
                                              what, LARGEST_CHUNK >> 20, fix)
                                     : require_room(what, 12 * (double)s->pending.size, fix, err);
    if (status) error_prefix(err, "%s:%lld", s->path, (long long)s->line);
    return status;
}

static moiety_status read_chunk(file_stream *s, chunk *c, moiety_error *err)
{
    text_cut cut;
    for (size_t from = CHUNK_BYTES;;) {
        const size_t size = s->pending.size - s->taken;
        cut = find_cut(s, s->pending.bytes + s->taken, size, from);
        if (cut.at || s->file.ended) break;
        if (size > from) from = size;
        buffer_drop(&s->pending, s->taken);
        s->taken = 0;
        moiety_status status = check_uncut(s, err);
        if (!status) status = text_file_read(&s->file, &s->pending, err);
        if (status) return status;
    }
    const bool searched = s->encoder->codec && !s->file.records;
    if (searched && matcher_status(s->encoder->benches[0]->matcher, NULL) == MOIETY_NO_MEMORY)
        return FAIL_MEMORY(err);
    c->last = cut.at == 0;
    buffer_add(&c->text, s->pending.bytes + s->taken,
               c->last ? s->pending.size - s->taken : cut.at);
    s->taken += c->text.size;
    s->depth = cut.depth;
    if (!s->file.raw) s->line += count_newlines(c->text.bytes, c->text.size);
    c->stored = s->file.source.offset;
    return buffer_status(&c->text, err);
}

static void empty_chunk(chunk *c)
{
    buffer_free(&c->text);
    buffer_free(&c->ids);
    buffer_free(&c->records);
}

/* Where chunks are large, a batch holds fewer. */
static void read_batch(file_stream *s, chunk_batch *batch, int threads)
{
    const int most = threads * CHUNKS_PER_THREAD;
    size_t bytes = 0;
    for (batch->count = 0; !s->ended && batch->count < most; batch->count++) {
        if (batch->count >= threads && bytes > (size_t)most * 2 * CHUNK_BYTES) break;
        chunk *c = &batch->chunks[batch->count];
        empty_chunk(c);
        c->first = !s->started;
        c->depth = s->depth;
        c->line = s->line;
        c->status = read_chunk(s, c, &c->error);
        s->started = true;
        s->ended = c->status || c->last;
        bytes += c->text.size;
    }
}

/* ---- Encoding ---- */

static moiety_status encode_lines(const file_stream *s, workbench *w, chunk *c, moiety_error *err)
{
    int64_t line = c->line;
    for (size_t at = 0, size; at < c->text.size; at += size + 1, line++) {
        char *start = c->text.bytes + at;
        const char *newline = memchr(start, '\n', c->text.size - at);
        size = newline ? (size_t)(newline - start) : c->text.size - at;
        line_record record;
        moiety_status status = json_line_read(&record, start, size, err);
        if (!status && record.kind == LINE_BLANK) continue;
        if (!status && s->encoder->end == NO_ID)
            status = REFUSE(
                err,
                "records need an end token, and the tokenizer names none; put a "
                "tokenizer_config.json with {\"eos_token\": \"...\"} beside its tokenizer.json");
        const size_t before = c->ids.size;
        record_entry entry = {record.kind, line};
        if (!status) entry.prompt_count = encode_record(s->encoder, w, &record, &c->ids);
        if (!status) status = workbench_status(w, &c->ids, err);
        if (status) {
            error_prefix(err, "%s:%lld", s->path, (long long)line);
            return status;
        }
        entry.count = (c->ids.size - before) / sizeof(int32_t);
        buffer_add(&c->records, &entry, sizeof entry);
    }
    return MOIETY_OK;
}

static void encode_chunk(const file_stream *s, workbench *w, chunk *c)
{
    if (c->status) return;
    text_piece piece = {c->text.bytes, c->text.size, .depth = c->depth};
    if (c->first && !s->file.raw) piece = whole_text(piece.text, piece.size);
    buffer_reserve(&c->ids, CHUNK_BYTES);
    workbench_renew(w);
    if (s->file.records) {
        c->status = encode_lines(s, w, c, &c->error);
    } else {
        encode_part(s->encoder, w, piece, c->first, c->last, &c->ids);
        c->status = workbench_status(w, &c->ids, &c->error);
        if (c->status) error_prefix(&c->error, "%s:%lld", s->path, (long long)c->line);
    }
    if (!c->ids.failed && !c->records.failed) return;
    c->records.size = 0;
    c->status = FAIL_MEMORY(&c->error);
}

/* ---- Handing over ---- */

static moiety_status check_kind(file_stream *s, const record_entry *record, moiety_error *err)
{
    static const char *const keys[] = {
        [LINE_TEXT] = "\"text\"", [LINE_PROMPT] = "\"prompt\" and \"completion\""};
    if (s->first_record.kind == LINE_BLANK) s->first_record = *record;
    if (record->kind == s->first_record.kind) return MOIETY_OK;
    return REFUSE(err,
                  "%s:%lld: this record has %s, but that on line %lld has %s; keep to one kind "
                  "in a file",
                  s->path, (long long)record->line, keys[record->kind],
                  (long long)s->first_record.line, keys[s->first_record.kind]);
}

static moiety_status hand_over_chunk(file_stream *s, const chunk *c, moiety_error *err)
{
    const id_receiver *to = s->receiver;
    const int32_t *ids = (const int32_t *)c->ids.bytes;
    const record_entry *records = (const record_entry *)c->records.bytes;
    moiety_status status = MOIETY_OK;
    for (size_t i = 0, at = 0; !status && i < c->records.size / sizeof *records; i++) {
        const record_entry *r = &records[i];
        const encoded_ids record = {ids + at, (int64_t)r->count, true, (int64_t)r->prompt_count,
                                    r->line};
        status = check_kind(s, r, err);
        if (!status && r->kind == LINE_PROMPT) status = to->take(to->user, &record, err);
        at += r->count;
    }
    if (!status && c->status) status = FAIL(err, c->status, "%s", c->error.message);
    if (!status && c->ids.size && s->first_record.kind != LINE_PROMPT)
        status = to->take(to->user, &(encoded_ids){ids, (int64_t)(c->ids.size / sizeof *ids)}, err);
    if (!status && to->report) to->report(to->user, c->stored, s->file.source.file.size);
    return status;
}

typedef struct {
    file_stream *stream;
    chunk_batch *now, *other;
    int threads;
    _Atomic int next; /* of the chunks in `now` */
    moiety_status status;
    moiety_error *err;
} batch_task;

static void encode_batch(void *argument, int thread)
{
    batch_task *t = argument;
    file_stream *s = t->stream;
    for (int i = 0; thread == 0 && !t->status && i < t->other->count; i++)
        t->status = hand_over_chunk(s, &t->other->chunks[i], t->err);
    if (thread == 0 && !t->status) read_batch(s, t->other, t->threads);
    for (int i; (i = t->next++) < t->now->count;)
        encode_chunk(s, s->encoder->benches[thread], &t->now->chunks[i]);
}

static moiety_status run_batches(file_stream *s, chunk_batch batches[2], int threads,
                                 moiety_error *err)
{
    thread_pool *pool;
    moiety_status status = thread_pool_open(&pool, threads, err);
    if (!status) read_batch(s, &batches[0], threads);
    for (int turn = 0; !status && batches[0].count + batches[1].count > 0; turn = !turn) {
        batch_task task = {s, &batches[turn], &batches[!turn], threads, .err = err};
        if (task.now->count > 1)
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
    const size_t room = (size_t)threads * CHUNKS_PER_THREAD;
    file_stream s = {e, receiver, path, .line = 1};
    chunk *chunks = calloc(2 * room, sizeof *chunks);
    moiety_status status = chunks && buffer_reserve(&s.pending, CHUNK_BYTES)
                               ? encoder_reserve_benches(e, threads, err)
                               : FAIL_MEMORY(err);
    if (!status) status = text_file_open(&s.file, path, !e->codec, err);
    if (!status) status = run_batches(&s, (chunk_batch[]){{chunks}, {chunks + room}}, threads, err);
    for (size_t i = 0; chunks && i < 2 * room; i++) empty_chunk(&chunks[i]);
    free(chunks);
    buffer_free(&s.pending);
    text_file_close(&s.file);
    return status;
}
