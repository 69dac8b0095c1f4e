/* Searches for patterns with PCRE2, within a budget of steps.
 *
 * PCRE2's own match limit applies to each start position separately, and does not count long scans.
 * Each pattern is therefore compiled twice. The metered version counts its steps in callouts. The
 * fast version has no callouts, is anchored at the first position and has a low match limit, which
 * is enough for nearly every word. Every SAMPLE_INTERVAL-th search uses the metered version
 * instead, and its cost is charged for the whole interval. */
#include "tokenizer/pattern.h"

#include "base/checksum.h"
#include "base/machine.h"
#include "formats/utf8.h"
#include "tokenizer/regex_translation.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <math.h>
#include <pcre2.h>
#include <stdlib.h>
#include <utf8proc.h>

enum { BASE_STEP_BUDGET = 1 << 30, STEPS_PER_BYTE = 256, STEPS_PER_CALLOUT = 16 };
enum { FAST_MATCH_LIMIT = 200, FAST_MAX_TEXT_BYTES = 128 << 10, SAMPLE_INTERVAL = 61 };

struct text_pattern {
    regex_translation translated;
    pcre2_code *metered, *atoms[MAX_ATOMS];
    /* `fast` is NULL if the metered version has no callout or is not JIT-compiled. */
    pcre2_code *fast;
    bool is_jit; /* Whether JIT compilation succeeded. Some systems forbid it. */
};

struct matcher {
    pcre2_match_data *data;
    pcre2_match_context *context, *fast_context;
    pcre2_jit_stack *stack;
    int searches_since_sample;
    int64_t step_budget;
    int64_t steps, max_steps; /* of the current search */
    size_t start, position;   /* the match start and the position at the last callout */
    moiety_status status;
};

static moiety_status compile(pcre2_code **out, const char *text, uint32_t options,
                             moiety_error *err)
{
    pcre2_compile_context *context = pcre2_compile_context_create(NULL);
    if (!context) return FAIL_MEMORY(err);
    pcre2_set_newline(context, PCRE2_NEWLINE_LF);
    /* The start-of-match optimizations in the JIT of PCRE2 10.42 can backtrack into an atomic
     * group, so they are disabled for patterns that could trigger that. */
    const uint32_t start_options =
        strstr(text, "(?>") || strstr(text, "){") ? PCRE2_NO_START_OPTIMIZE : 0;
    int error_code;
    PCRE2_SIZE offset;
    *out = pcre2_compile((PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED,
                         PCRE2_UTF | PCRE2_MULTILINE | start_options | options, &error_code,
                         &offset, context);
    pcre2_compile_context_free(context);
    if (*out) return MOIETY_OK;
    if (error_code == PCRE2_ERROR_HEAP_FAILED) return FAIL_MEMORY(err);
    PCRE2_UCHAR message[128];
    pcre2_get_error_message(error_code, message, sizeof message);
    return REFUSE(err, "%s", (const char *)message);
}

static moiety_status compile_fast(text_pattern *p, moiety_error *err)
{
    if (!p->is_jit || !strstr(p->translated.text.bytes, CALLOUT)) return MOIETY_OK;
    char *text = strdup(p->translated.text.bytes), *to = text;
    if (!text) return FAIL_MEMORY(err);
    for (const char *at = text; *at;) {
        if (strncmp(at, CALLOUT, strlen(CALLOUT)) == 0)
            at += strlen(CALLOUT);
        else
            *to++ = *at++;
    }
    *to = '\0';
    const moiety_status status = compile(&p->fast, text, PCRE2_ANCHORED, err);
    free(text);
    if (status || pcre2_jit_compile(p->fast, PCRE2_JIT_COMPLETE) == 0) return status;
    pcre2_code_free(p->fast);
    p->fast = NULL;
    return MOIETY_OK;
}

moiety_status pattern_compile(text_pattern **out, const char *text, size_t size, bool literal,
                              moiety_error *err)
{
    text_pattern *p = calloc(1, sizeof *p);
    *out = NULL;
    if (!p) return FAIL_MEMORY(err);
    const regex_translation *t = &p->translated;
    moiety_status status = regex_translate(&p->translated, text, size, literal, err);
    if (!status) status = compile(&p->metered, t->text.bytes, 0, err);
    for (size_t i = 0; !status && i < t->atoms.count; i++)
        status = compile(&p->atoms[i], t->atoms.items[i], 0, err);
    p->is_jit = !status && pcre2_jit_compile(p->metered, PCRE2_JIT_COMPLETE) == 0;
    if (!status) status = compile_fast(p, err);
    if (status) {
        pattern_free(p);
        return status;
    }
    *out = p;
    return MOIETY_OK;
}

void pattern_free(text_pattern *p)
{
    if (!p) return;
    pcre2_code_free(p->metered);
    pcre2_code_free(p->fast);
    for (int i = 0; i < MAX_ATOMS; i++) pcre2_code_free(p->atoms[i]);
    regex_translation_free(&p->translated);
    free(p);
}

static int count_steps(pcre2_callout_block *callout, void *user)
{
    matcher *m = user;
    const size_t current = callout->current_position;
    if (callout->start_match != m->start) m->position = m->start = callout->start_match;
    m->steps += STEPS_PER_CALLOUT +
                (int64_t)(current > m->position ? current - m->position : m->position - current);
    m->position = current;
    return m->steps > m->max_steps ? PCRE2_ERROR_CALLOUT : 0;
}

matcher *matcher_new(void)
{
    enum { HEAP_KIB = 256 << 10 };
    matcher *m = malloc(sizeof *m);
    if (!m) return NULL;
    *m = (matcher){pcre2_match_data_create(1, NULL), pcre2_match_context_create(NULL),
                   pcre2_match_context_create(NULL), .step_budget = BASE_STEP_BUDGET};
    if (!m->data || !m->context || !m->fast_context) {
        matcher_free(m);
        return NULL;
    }
    pcre2_set_match_limit(m->context, UINT32_MAX);
    pcre2_set_heap_limit(m->context, HEAP_KIB);
    pcre2_set_callout(m->context, count_steps, m);
    pcre2_set_match_limit(m->fast_context, FAST_MATCH_LIMIT);
    return m;
}

void matcher_free(matcher *m)
{
    if (!m) return;
    pcre2_match_data_free(m->data);
    pcre2_match_context_free(m->context);
    pcre2_match_context_free(m->fast_context);
    pcre2_jit_stack_free(m->stack);
    free(m);
}

moiety_status matcher_status(const matcher *m, moiety_error *err)
{
    if (m->status != MOIETY_BAD_INPUT) return m->status ? FAIL_MEMORY(err) : MOIETY_OK;
    return REFUSE(err,
                  "a pattern of tokenizer.json backtracks past the limit of 2^30 steps and %d for "
                  "each byte, or overflows its stack; simplify the pattern's quantifiers",
                  STEPS_PER_BYTE);
}

void matcher_reset(matcher *m)
{
    m->step_budget = BASE_STEP_BUDGET;
    m->searches_since_sample = 0;
    m->status = MOIETY_OK;
}

/* Only a repeated group can overflow the default JIT stack. The large stack takes physical memory
 * only as it is used. */
static bool add_large_stack(matcher *m)
{
    if (m->stack) return false;
    const double size = fmin(0x1p31, machine_free_memory() / 4);
    m->stack = pcre2_jit_stack_create(1 << 20, (size_t)size, NULL);
    pcre2_jit_stack_assign(m->context, NULL, m->stack);
    return m->stack;
}

static text_match last_match(const matcher *m)
{
    const PCRE2_SIZE *found = pcre2_get_ovector_pointer(m->data);
    return (text_match){found[0], found[1]};
}

static text_match find_metered(const text_pattern *p, matcher *m, const char *text, size_t size,
                               size_t from, bool is_sample)
{
    int result;
    do {
        m->steps = 0;
        m->max_steps = m->step_budget + STEPS_PER_BYTE * (int64_t)(size - from);
        m->position = m->start = from;
        result = (p->is_jit ? pcre2_jit_match : pcre2_match)(
            p->metered, (PCRE2_SPTR)text, size, from, PCRE2_NO_UTF_CHECK, m->data, m->context);
    } while (result == PCRE2_ERROR_JIT_STACKLIMIT && add_large_stack(m));
    const text_match found = result < 0 ? (text_match){size, size} : last_match(m);
    const int64_t weight = is_sample && found.start == from ? SAMPLE_INTERVAL : 1;
    m->step_budget += weight * (STEPS_PER_BYTE * (int64_t)(found.end - from) - m->steps);
    if (result < PCRE2_ERROR_NOMATCH || m->step_budget < 0)
        m->status = result == PCRE2_ERROR_NOMEMORY ? MOIETY_NO_MEMORY : MOIETY_BAD_INPUT;
    return found;
}

text_match pattern_find(const text_pattern *p, matcher *m, const char *text, size_t size,
                        size_t from)
{
    if (m->status) return (text_match){size, size};
    const bool can_use_fast = p->fast && size - from <= FAST_MAX_TEXT_BYTES;
    const bool is_sample = can_use_fast && ++m->searches_since_sample == SAMPLE_INTERVAL;
    if (is_sample) m->searches_since_sample = 0;
    if (can_use_fast && !is_sample &&
        pcre2_jit_match(p->fast, (PCRE2_SPTR)text, size, from, 0, m->data, m->fast_context) >= 0)
        return last_match(m);
    return find_metered(p, m, text, size, from, is_sample);
}

static atom_set atoms_matching(const text_pattern *p, matcher *m, int32_t code)
{
    char bytes[4];
    const size_t size = utf8_encode(code, bytes);
    atom_set set = 0;
    for (size_t i = 0; i < p->translated.atoms.count; i++) {
        const int result = pcre2_match(p->atoms[i], (PCRE2_SPTR)bytes, size, 0, 0, m->data, NULL);
        if (result < PCRE2_ERROR_NOMATCH) m->status = MOIETY_NO_MEMORY;
        set |= (atom_set)(result >= 0) << i;
    }
    return set;
}

/* A match attempt that starts before the boundary can see past it only by trying an atom on `b`
 * after another atom has matched `a`. If no such atom matches `b`, the attempt behaves as it does
 * at the end of a text. */
bool pattern_allows_boundary(const text_pattern *p, matcher *m, int32_t a, int32_t b,
                             match_coverage coverage[2])
{
    const regex_translation *t = &p->translated;
    if (t->sets_unusable) return false;
    const atom_set matching[2] = {atoms_matching(p, m, a), atoms_matching(p, m, b)};
    for (int i = 0; i < MAX_ATOMS; i++) {
        if (matching[0] >> i & 1 && t->follow[i] & matching[1]) return false;
    }
    const atom_set edges[2] = {t->sets.last, t->sets.first};
    for (int side = 0; side < 2; side++)
        coverage[side] = matching[side] & t->sets.sufficient ? MATCHED_ALWAYS
                         : matching[side] & edges[side]      ? MATCHED_MAYBE
                                                             : MATCHED_NEVER;
    return true;
}

uint64_t unicode_versions_hash(void)
{
    char pcre2_version[32] = "";
    pcre2_config(PCRE2_CONFIG_UNICODE_VERSION, pcre2_version);
    const char *utf8proc_version_text = utf8proc_unicode_version();
    return checksum_of(pcre2_version, strlen(pcre2_version),
                       checksum_of(utf8proc_version_text, strlen(utf8proc_version_text), 0));
}
