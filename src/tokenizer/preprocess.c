/* Runs a piece of text through the preprocessing steps, and recurses wherever a step splits it. */
#include "tokenizer/preprocess.h"

#include <stdlib.h>

enum { GROWTH_PER_BYTE = 32, BASE_GROWTH = 256 };

typedef struct {
    const preprocess_list *list;
    const bpe_model *model;
    encode_scratch *scratch;
    byte_buffer *out;
} preprocess_run;

static void run_from(const preprocess_run *run, int index, text_piece piece);

text_piece piece_from_text(const char *text, size_t size)
{
    const char *second = text;
    if (size) utf8_next(&second);
    return (text_piece){text, size, size ? (size_t)(second - text) : 0};
}

static text_piece slice_piece(text_piece piece, size_t start, size_t end)
{
    const size_t first_char_bytes = piece.first_char_bytes < end ? piece.first_char_bytes : end;
    return (text_piece){piece.text + start, end - start,
                        first_char_bytes > start ? first_char_bytes - start : 0,
                        start == 0 ? piece.continued_steps : 0};
}

static bool overlaps_quoted(const token_watch *watch, size_t begin, size_t end)
{
    size_t low = 0;
    for (size_t high = watch->quoted_count; low < high;) {
        const size_t middle = (low + high) / 2;
        if (watch->quoted[middle].end <= begin)
            low = middle + 1;
        else
            high = middle;
    }
    return low < watch->quoted_count && watch->quoted[low].begin < end;
}

static void extract_added_tokens(const preprocess_run *run, int index, text_piece piece)
{
    const added_token_set *set = run->list->steps[index].added_tokens;
    const token_watch *watch = &run->scratch->watch;
    const size_t offset = (uintptr_t)piece.text - (uintptr_t)watch->text.bytes;
    const bool is_watched = offset < watch->text.size;
    size_t from = 0, consumed = 0;
    text_match match;
    for (const added_token *token;
         (token = added_tokens_find(set, piece.text, piece.size, &from, consumed, &match));) {
        if (is_watched && token->is_special &&
            overlaps_quoted(watch, offset + from - token->size, offset + from))
            continue;
        if (consumed < match.start)
            run_from(run, index + 1, slice_piece(piece, consumed, match.start));
        consumed = match.end;
        if (match.start >= match.end) continue;
        add_id(run->out, token->id);
        if (!is_watched || !watch->found) continue;
        const found_token found = {
            {(uint32_t)(offset + match.start), (uint32_t)(offset + match.end)}, run->out->size};
        buffer_add(watch->found, &found, sizeof found);
    }
    run_from(run, index + 1, slice_piece(piece, consumed, piece.size));
}

/* Whether two adjacent segments stay in one word, given which of them are delimiters. */
static bool stays_joined(split_behavior behavior, bool previous_is_delimiter, bool is_delimiter)
{
    return (behavior == SPLIT_CONTIGUOUS && previous_is_delimiter == is_delimiter) ||
           (behavior == SPLIT_MERGED_WITH_PREVIOUS && !previous_is_delimiter && is_delimiter) ||
           (behavior == SPLIT_MERGED_WITH_NEXT && previous_is_delimiter && !is_delimiter);
}

/* Splits a piece into words. The piece consists of segments: matches, and the gaps between them. */
static void split(const preprocess_run *run, int index, text_piece piece)
{
    const preprocess_step *s = &run->list->steps[index];
    size_t word_start = 0;
    bool previous_is_delimiter = false;
    text_match next = {0};
    for (size_t at = 0; at < piece.size;) {
        if (at == next.end)
            next = pattern_find(s->pattern, run->scratch->matcher, piece.text, piece.size, at);
        const bool is_match = at == next.start, is_delimiter = is_match != s->invert;
        if (at > word_start && !stays_joined(s->behavior, previous_is_delimiter, is_delimiter)) {
            run_from(run, index + 1, slice_piece(piece, word_start, at));
            word_start = at;
        }
        at = is_match ? next.end : next.start;
        if (is_delimiter && s->behavior == SPLIT_REMOVED) word_start = at;
        previous_is_delimiter = is_delimiter;
    }
    run_from(run, index + 1, slice_piece(piece, word_start, piece.size));
}

size_t max_text_growth(size_t size)
{
    return GROWTH_PER_BYTE * size + BASE_GROWTH;
}

moiety_status refuse_text_growth(moiety_error *err)
{
    return REFUSE(err,
                  "the steps of tokenizer.json add more than the limit of %d bytes per byte of "
                  "text; shorten the content of its Replace and Prepend steps",
                  GROWTH_PER_BYTE);
}

/* The tokenizers library aligns a replacement with the last character that it replaces. */
size_t add_replaced(byte_buffer *out, size_t max_size, const text_pattern *pattern, matcher *m,
                    text_span content, text_piece piece)
{
    size_t first_char_bytes = 0;
    for (size_t at = 0; at < piece.size && out->size <= max_size && !out->failed;) {
        const text_match found = pattern_find(pattern, m, piece.text, piece.size, at);
        const text_piece gap = slice_piece(piece, at, found.start);
        buffer_add(out, gap.text, gap.size);
        first_char_bytes += gap.first_char_bytes;
        if (found.start == found.end) break;
        buffer_add(out, content.bytes, content.size);
        if (found.end <= piece.first_char_bytes) first_char_bytes += content.size;
        at = found.end;
    }
    return first_char_bytes;
}

static void add_converted(byte_buffer *out, const preprocess_step *s, const char *text, size_t size)
{
    if (s->kind == PREPROCESS_UNICODE)
        unicode_normalize(out, text, size, s->normalizer);
    else
        add_byte_level_chars(out, text, size);
}

static text_piece rewrite(const preprocess_run *run, int index, text_piece piece)
{
    const preprocess_step *s = &run->list->steps[index];
    byte_buffer *out = &run->scratch->rewritten[index];
    const size_t max_size = piece.size + (size_t)run->scratch->growth_left;
    size_t first_char_bytes;
    out->size = 0;
    if (s->kind == PREPROCESS_PREPEND) {
        buffer_add(out, s->content.bytes, s->content.size);
        buffer_add(out, piece.text, piece.size);
        first_char_bytes = piece.first_char_bytes ? piece.first_char_bytes + s->content.size : 0;
    } else if (s->kind == PREPROCESS_REPLACE) {
        first_char_bytes =
            add_replaced(out, max_size, s->pattern, run->scratch->matcher, s->content, piece);
    } else {
        add_converted(out, s, piece.text, piece.first_char_bytes);
        first_char_bytes = out->size;
        out->size = 0;
        add_converted(out, s, piece.text, piece.size);
    }
    run->out->failed |= out->failed;
    if (out->size > max_size) run->scratch->status = refuse_text_growth(&run->scratch->error);
    if (run->scratch->status) return (text_piece){piece.text};
    if (out->size > piece.size) run->scratch->growth_left -= (int64_t)(out->size - piece.size);
    if (first_char_bytes > out->size) first_char_bytes = out->size;
    while (first_char_bytes < out->size && utf8_continues(out->bytes[first_char_bytes]))
        first_char_bytes++;
    return (text_piece){out->bytes, out->failed ? 0 : out->size, first_char_bytes,
                        piece.continued_steps};
}

static bool needs_prefix(const preprocess_step *s, text_piece piece)
{
    const bool is_present =
        piece.size >= s->content.size && memcmp(piece.text, s->content.bytes, s->content.size) == 0;
    return !(s->skip_if_present && is_present) &&
           !(s->only_at_text_start && !piece.first_char_bytes);
}

static text_piece strip(const preprocess_step *s, text_piece piece, bool continues)
{
    const char *start = piece.text, *end = start + piece.size;
    if (s->strip_left && !continues) start = skip_white_space(start, end);
    if (s->strip_right) end = trim_white_space(start, end);
    return slice_piece(piece, (size_t)(start - piece.text), (size_t)(end - piece.text));
}

static void run_from(const preprocess_run *run, int index, text_piece piece)
{
    if (run->scratch->status) return;
    for (; piece.size && index < run->list->count; index++) {
        const preprocess_step *s = &run->list->steps[index];
        const bool continues = index < piece.continued_steps;
        if (s->kind == PREPROCESS_ADDED_TOKENS || s->kind == PREPROCESS_SPLIT) {
            (s->kind == PREPROCESS_ADDED_TOKENS ? extract_added_tokens : split)(run, index, piece);
            return;
        }
        if (s->kind == PREPROCESS_STRIP)
            piece = strip(s, piece, continues);
        else if (s->kind != PREPROCESS_PREPEND || (!continues && needs_prefix(s, piece)))
            piece = rewrite(run, index, piece);
    }
    if (piece.size && run->model)
        run->scratch->status = bpe_encode(run->model, &run->scratch->bpe, piece.text, piece.size,
                                          run->out, &run->scratch->error);
    else
        buffer_add(run->out, piece.text, piece.size);
}

void preprocess_and_encode(const preprocess_list *list, const bpe_model *model,
                           encode_scratch *scratch, text_piece piece, byte_buffer *out)
{
    scratch->growth_left = (int64_t)max_text_growth(piece.size);
    run_from(&(preprocess_run){list, model, scratch, out}, 0, piece);
}

moiety_status encode_scratch_status(const encode_scratch *scratch, const byte_buffer *out,
                                    moiety_error *err)
{
    const moiety_status status = matcher_status(scratch->matcher, err);
    if (status) return status;
    return scratch->status ? FAIL(err, scratch->status, "%s", scratch->error.message)
                           : buffer_status(out, err);
}

void encode_scratch_reset(encode_scratch *scratch)
{
    scratch->status = MOIETY_OK;
    matcher_reset(scratch->matcher);
}

encode_scratch *encode_scratch_new(void)
{
    encode_scratch *scratch = calloc(1, sizeof *scratch);
    if (scratch && (scratch->matcher = matcher_new())) return scratch;
    free(scratch);
    return NULL;
}

void encode_scratch_free(encode_scratch *scratch)
{
    if (!scratch) return;
    matcher_free(scratch->matcher);
    for (int i = 0; i < MAX_TOKENIZER_STEPS; i++) buffer_free(&scratch->rewritten[i]);
    bpe_scratch_free(&scratch->bpe);
    free(scratch);
}
