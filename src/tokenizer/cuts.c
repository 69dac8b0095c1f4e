/* Where a text can be cut so that its parts give the ids of the whole.
 *
 * The proof looks only at the two characters that meet at the cut, and follows them through the
 * stages. Each stage must treat the two sides alike whether they come together or apart. That goes
 * on until one surely ends a word there, or else through the merges as well. */
#include "tokenizer/stages.h"

typedef enum {
    SEAM_UNSAFE,
    SEAM_GOES_ON, /* the stage does not care, and the piece goes on across it */
    SEAM_ENDS_WORD,
} seam;

static seam split_seam(const text_stage *s, matcher *m, int32_t a, int32_t b)
{
    matched sides[2];
    if (!pattern_keeps_apart(s->pattern, m, a, b, sides)) return SEAM_UNSAFE;
    if (sides[0] == MATCHED_NEVER && sides[1] == MATCHED_NEVER) return SEAM_GOES_ON;
    if (sides[0] != MATCHED_ALWAYS && sides[1] != MATCHED_ALWAYS) return SEAM_UNSAFE;
    const matched delimiter = s->invert ? MATCHED_NEVER : MATCHED_ALWAYS;
    bool ends = true;
    if (s->rule == SPLIT_WITH_PREVIOUS) ends = sides[0] == delimiter;
    if (s->rule == SPLIT_WITH_NEXT) ends = sides[1] == delimiter;
    if (s->rule == SPLIT_CONTIGUOUS) ends = sides[0] == MATCHED_NEVER || sides[1] == MATCHED_NEVER;
    return ends ? SEAM_ENDS_WORD : SEAM_UNSAFE;
}

static bool replace_keeps_apart(const text_stage *s, matcher *m, int32_t *a, int32_t *b)
{
    matched sides[2];
    if (!pattern_keeps_apart(s->pattern, m, *a, *b, sides)) return false;
    for (int side = 0; side < 2; side++) {
        if (sides[side] == MATCHED_NEVER) continue;
        if (s->content.size == 0) return false;
        int32_t *code = side ? b : a;
        const int32_t edge =
            side ? utf8_at(s->content.bytes) : utf8_before(s->content.bytes + s->content.size);
        if (sides[side] == MATCHED_MAYBE && edge != *code) return false;
        *code = edge;
    }
    return true;
}

static void spell_edges(int32_t *a, int32_t *b)
{
    char bytes[4];
    *a = byte_spelling((unsigned char)bytes[utf8_encode(*a, bytes) - 1]);
    utf8_encode(*b, bytes);
    *b = byte_spelling((unsigned char)bytes[0]);
}

static seam stage_seam(const text_stage *s, matcher *m, int32_t *a, int32_t *b)
{
    bool safe = true;
    switch (s->kind) {
    case STAGE_SPLIT: return split_seam(s, m, *a, *b);
    case STAGE_ADDED: safe = added_keeps_apart(s->added, *a, *b); break;
    case STAGE_FORM: safe = form_keeps_apart(s->form, a, b); break;
    case STAGE_STRIP: safe = !is_white_space(*a); break;
    case STAGE_REPLACE: safe = replace_keeps_apart(s, m, a, b); break;
    case STAGE_SPELL: spell_edges(a, b); break;
    case STAGE_PREFIX: break;
    }
    return safe ? SEAM_GOES_ON : SEAM_UNSAFE;
}

/* Zero if the cut is not safe. */
static int depth_of_cut(const stage_list *list, const bpe_model *model, matcher *m, int32_t a,
                        int32_t b)
{
    for (int i = 0; i < list->count; i++) {
        const seam outcome = stage_seam(&list->stages[i], m, &a, &b);
        if (outcome != SEAM_GOES_ON) return outcome == SEAM_ENDS_WORD ? i + 1 : 0;
    }
    if (model->spells_bytes) spell_edges(&a, &b);
    return bpe_keeps_apart(model, a, b) ? list->count + 1 : 0;
}

text_cut stages_find_cut(const stage_list *list, const bpe_model *model, matcher *m,
                         const char *text, size_t size, size_t from)
{
    enum { REMEMBERED = 1021 };
    uint64_t unsafe[REMEMBERED] = {0};
    for (size_t at = from; at < size; at++) {
        if (utf8_continues(text[at])) continue;
        const int32_t a = utf8_before(text + at), b = utf8_at(text + at);
        const uint64_t pair = pair_key(a, b);
        if (unsafe[pair % REMEMBERED] == pair) continue;
        const int depth = depth_of_cut(list, model, m, a, b);
        if (depth) return (text_cut){at, depth};
        unsafe[pair % REMEMBERED] = pair;
    }
    return (text_cut){0};
}
