/* Running a piece of text through the stages, depth first. */
#include "tokenizer/stages.h"

#include <stdlib.h>

enum { GROWTH_A_BYTE = 32, FREE_GROWTH = 256 };

typedef struct {
    const stage_list *list;
    const bpe_model *model;
    workbench *bench;
    byte_buffer *out;
} journey;

static void run_from(const journey *j, int index, text_piece piece);

text_piece whole_text(const char *text, size_t size)
{
    const char *second = text;
    if (size) utf8_next(&second);
    return (text_piece){text, size, size ? (size_t)(second - text) : 0};
}

static text_piece part_of(text_piece piece, size_t start, size_t end)
{
    const size_t head = piece.head < end ? piece.head : end;
    return (text_piece){piece.text + start, end - start, head > start ? head - start : 0,
                        start == 0 ? piece.depth : 0};
}

static void pick_added(const journey *j, int index, text_piece piece)
{
    const added_set *set = j->list->stages[index].added;
    size_t from = 0, done = 0;
    text_match taken;
    for (const added_token *token;
         (token = added_find(set, piece.text, piece.size, &from, done, &taken)); done = taken.end) {
        if (done < taken.start) run_from(j, index + 1, part_of(piece, done, taken.start));
        if (taken.start < taken.end) add_id(j->out, token->id);
    }
    run_from(j, index + 1, part_of(piece, done, piece.size));
}

/* Whether a word goes on from one stretch into the next, given which of them are delimiters. */
static bool stays_joined(split_rule rule, bool before, bool after)
{
    return (rule == SPLIT_CONTIGUOUS && before == after) ||
           (rule == SPLIT_WITH_PREVIOUS && !before && after) ||
           (rule == SPLIT_WITH_NEXT && before && !after);
}

/* A piece is a row of stretches: matches, and the gaps between them. */
static void split(const journey *j, int index, text_piece piece)
{
    const text_stage *s = &j->list->stages[index];
    size_t word = 0;
    bool before = false;
    text_match next = {0};
    for (size_t at = 0; at < piece.size;) {
        if (at == next.end)
            next = pattern_find(s->pattern, j->bench->matcher, piece.text, piece.size, at);
        const bool matches = at == next.start, delimiter = matches != s->invert;
        if (at > word && !stays_joined(s->rule, before, delimiter)) {
            run_from(j, index + 1, part_of(piece, word, at));
            word = at;
        }
        at = matches ? next.end : next.start;
        if (delimiter && s->rule == SPLIT_REMOVED) word = at;
        before = delimiter;
    }
    run_from(j, index + 1, part_of(piece, word, piece.size));
}

size_t most_growth(size_t size)
{
    return GROWTH_A_BYTE * size + FREE_GROWTH;
}

moiety_status refuse_growth(moiety_error *err)
{
    return REFUSE(err,
                  "the steps of tokenizer.json add more than the limit of %d bytes for each of the "
                  "text's; shorten what its Replace and Prepend steps put in",
                  GROWTH_A_BYTE);
}

/* The library counts a replacement as coming from the last character that it replaces. */
size_t add_replaced(byte_buffer *out, size_t most, const text_pattern *pattern, matcher *m,
                    text_span content, text_piece piece)
{
    size_t head = 0;
    for (size_t at = 0; at < piece.size && out->size <= most && !out->failed;) {
        const text_match found = pattern_find(pattern, m, piece.text, piece.size, at);
        const text_piece gap = part_of(piece, at, found.start);
        buffer_add(out, gap.text, gap.size);
        head += gap.head;
        if (found.start == found.end) break;
        buffer_add(out, content.bytes, content.size);
        if (found.end <= piece.head) head += content.size;
        at = found.end;
    }
    return head;
}

static void add_converted(byte_buffer *out, const text_stage *s, const char *text, size_t size)
{
    if (s->kind == STAGE_FORM)
        add_in_form(out, text, size, s->form);
    else
        add_byte_spellings(out, text, size);
}

static text_piece rewrite(const journey *j, int index, text_piece piece)
{
    const text_stage *s = &j->list->stages[index];
    byte_buffer *out = &j->bench->rewritten[index];
    const size_t most = piece.size + (size_t)j->bench->growth;
    size_t head;
    out->size = 0;
    if (s->kind == STAGE_PREFIX) {
        buffer_add(out, s->content.bytes, s->content.size);
        buffer_add(out, piece.text, piece.size);
        head = piece.head ? piece.head + s->content.size : 0;
    } else if (s->kind == STAGE_REPLACE) {
        head = add_replaced(out, most, s->pattern, j->bench->matcher, s->content, piece);
    } else {
        add_converted(out, s, piece.text, piece.head);
        head = out->size;
        out->size = 0;
        add_converted(out, s, piece.text, piece.size);
    }
    j->out->failed |= out->failed;
    if (out->size > most) j->bench->status = refuse_growth(&j->bench->refusal);
    if (j->bench->status) return (text_piece){piece.text};
    if (out->size > piece.size) j->bench->growth -= (int64_t)(out->size - piece.size);
    if (head > out->size) head = out->size;
    while (head < out->size && utf8_continues(out->bytes[head])) head++;
    return (text_piece){out->bytes, out->failed ? 0 : out->size, head, piece.depth};
}

static bool needs_prefix(const text_stage *s, text_piece piece)
{
    const bool there =
        piece.size >= s->content.size && memcmp(piece.text, s->content.bytes, s->content.size) == 0;
    return !(s->unless_there && there) && !(s->first_only && !piece.head);
}

static text_piece strip(const text_stage *s, text_piece piece, bool continues)
{
    const char *start = piece.text, *end = start + piece.size;
    if (s->left && !continues) start = skip_white_space(start, end);
    if (s->right) end = trim_white_space(start, end);
    return part_of(piece, (size_t)(start - piece.text), (size_t)(end - piece.text));
}

static void run_from(const journey *j, int index, text_piece piece)
{
    if (j->bench->status) return;
    for (; piece.size && index < j->list->count; index++) {
        const text_stage *s = &j->list->stages[index];
        const bool continues = index < piece.depth;
        if (s->kind == STAGE_ADDED || s->kind == STAGE_SPLIT) {
            (s->kind == STAGE_ADDED ? pick_added : split)(j, index, piece);
            return;
        }
        if (s->kind == STAGE_STRIP)
            piece = strip(s, piece, continues);
        else if (s->kind != STAGE_PREFIX || (!continues && needs_prefix(s, piece)))
            piece = rewrite(j, index, piece);
    }
    if (piece.size && j->model)
        j->bench->status = bpe_encode(j->model, &j->bench->bpe, piece.text, piece.size, j->out,
                                      &j->bench->refusal);
    else
        buffer_add(j->out, piece.text, piece.size);
}

void stages_run(const stage_list *list, const bpe_model *model, workbench *w, text_piece piece,
                byte_buffer *out)
{
    w->growth = (int64_t)most_growth(piece.size);
    run_from(&(journey){list, model, w, out}, 0, piece);
}

moiety_status workbench_status(const workbench *w, const byte_buffer *out, moiety_error *err)
{
    const moiety_status status = matcher_status(w->matcher, err);
    if (status) return status;
    return w->status ? FAIL(err, w->status, "%s", w->refusal.message) : buffer_status(out, err);
}

void workbench_renew(workbench *w)
{
    w->status = MOIETY_OK;
    matcher_renew(w->matcher);
}

workbench *workbench_new(void)
{
    workbench *w = calloc(1, sizeof *w);
    if (w && (w->matcher = matcher_new())) return w;
    free(w);
    return NULL;
}

void workbench_free(workbench *w)
{
    if (!w) return;
    matcher_free(w->matcher);
    for (int i = 0; i < MAX_STAGES; i++) buffer_free(&w->rewritten[i]);
    bpe_memory_free(&w->bpe);
    free(w);
}
