/* Finds chunk boundaries: offsets at which a text can be divided without changing its token ids.
 *
 * The check looks only at the two characters `a` and `b` on either side of the boundary, and tracks
 * what each preprocessing step turns them into. Every step must give the same result for the two
 * chunks as for the joined text. The boundary is safe once a Split step is certain to end a word
 * there. If no step does, the BPE merges must not span the boundary either. */
#include "tokenizer/preprocess.h"

typedef enum {
    BOUNDARY_UNSAFE,
    BOUNDARY_INSIDE_WORD, /* The step is unaffected, and the word continues across the boundary. */
    BOUNDARY_BETWEEN_WORDS,
} boundary_effect;

static boundary_effect split_effect(const preprocess_step *s, matcher *m, int32_t a, int32_t b)
{
    match_coverage coverage[2];
    if (!pattern_allows_boundary(s->pattern, m, a, b, coverage)) return BOUNDARY_UNSAFE;
    if (coverage[0] == MATCHED_NEVER && coverage[1] == MATCHED_NEVER) return BOUNDARY_INSIDE_WORD;
    if (coverage[0] != MATCHED_ALWAYS && coverage[1] != MATCHED_ALWAYS) return BOUNDARY_UNSAFE;
    const match_coverage delimiter = s->invert ? MATCHED_NEVER : MATCHED_ALWAYS;
    bool ends_word = true;
    if (s->behavior == SPLIT_MERGED_WITH_PREVIOUS) ends_word = coverage[0] == delimiter;
    if (s->behavior == SPLIT_MERGED_WITH_NEXT) ends_word = coverage[1] == delimiter;
    if (s->behavior == SPLIT_CONTIGUOUS)
        ends_word = coverage[0] == MATCHED_NEVER || coverage[1] == MATCHED_NEVER;
    return ends_word ? BOUNDARY_BETWEEN_WORDS : BOUNDARY_UNSAFE;
}

static bool replace_allows_boundary(const preprocess_step *s, matcher *m, int32_t *a, int32_t *b)
{
    match_coverage coverage[2];
    if (!pattern_allows_boundary(s->pattern, m, *a, *b, coverage)) return false;
    for (int side = 0; side < 2; side++) {
        if (coverage[side] == MATCHED_NEVER) continue;
        if (s->content.size == 0) return false;
        int32_t *code = side ? b : a;
        const int32_t edge =
            side ? utf8_at(s->content.bytes) : utf8_before(s->content.bytes + s->content.size);
        if (coverage[side] == MATCHED_MAYBE && edge != *code) return false;
        *code = edge;
    }
    return true;
}

static void to_byte_level_pair(int32_t *a, int32_t *b)
{
    char bytes[4];
    *a = byte_level_char((unsigned char)bytes[utf8_encode(*a, bytes) - 1]);
    utf8_encode(*b, bytes);
    *b = byte_level_char((unsigned char)bytes[0]);
}

/* Classifies the boundary for one step, and updates `*a` and `*b` to the characters that are
 * adjacent after that step. */
static boundary_effect step_effect(const preprocess_step *s, matcher *m, int32_t *a, int32_t *b)
{
    bool safe = true;
    switch (s->kind) {
    case PREPROCESS_SPLIT: return split_effect(s, m, *a, *b);
    case PREPROCESS_ADDED_TOKENS:
        safe = added_tokens_allow_boundary(s->added_tokens, *a, *b);
        break;
    case PREPROCESS_UNICODE: safe = unicode_normalizer_allows_boundary(s->normalizer, a, b); break;
    case PREPROCESS_STRIP: safe = !is_white_space(*a); break;
    case PREPROCESS_REPLACE: safe = replace_allows_boundary(s, m, a, b); break;
    case PREPROCESS_BYTE_LEVEL: to_byte_level_pair(a, b); break;
    case PREPROCESS_PREPEND: break;
    }
    return safe ? BOUNDARY_INSIDE_WORD : BOUNDARY_UNSAFE;
}

/* Returns the `continued_steps` of a chunk that starts between `a` and `b`, or 0 if that boundary
 * is not safe. */
static int count_continued_steps(const preprocess_list *list, const bpe_model *model, matcher *m,
                                 int32_t a, int32_t b)
{
    for (int i = 0; i < list->count; i++) {
        const boundary_effect effect = step_effect(&list->steps[i], m, &a, &b);
        if (effect != BOUNDARY_INSIDE_WORD) return effect == BOUNDARY_BETWEEN_WORDS ? i + 1 : 0;
    }
    if (model->is_byte_level) to_byte_level_pair(&a, &b);
    return bpe_allows_boundary(model, a, b) ? list->count + 1 : 0;
}

chunk_boundary find_chunk_boundary(const preprocess_list *list, const bpe_model *model, matcher *m,
                                   const char *text, size_t size, size_t from)
{
    enum { CACHE_SLOTS = 1021 };
    uint64_t unsafe_pairs[CACHE_SLOTS] = {0};
    for (size_t at = from; at < size; at++) {
        if (utf8_continues(text[at])) continue;
        const int32_t a = utf8_before(text + at), b = utf8_at(text + at);
        const uint64_t pair = pair_key(a, b);
        if (unsafe_pairs[pair % CACHE_SLOTS] == pair) continue;
        const int step_count = count_continued_steps(list, model, m, a, b);
        if (step_count) return (chunk_boundary){at, step_count};
        unsafe_pairs[pair % CACHE_SLOTS] = pair;
    }
    return (chunk_boundary){0};
}
