/* Matching patterns, through PCRE2.
 *
 * PCRE2's own limit holds for each starting place alone, and overlooks long scans. So a pattern is
 * compiled twice. The metered code counts its steps in callouts. The quick one has none, and only
 * tries the first place, briefly, which is enough for nearly every word. Now and then the metered
 * one takes its turn, and that counts for all the turns between. */
#include "tokenizer/pattern.h"

#include "base/checksum.h"
#include "base/machine.h"
#include "formats/utf8.h"
#include "tokenizer/dialect.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <math.h>
#include <pcre2.h>
#include <stdlib.h>
#include <utf8proc.h>

enum { FREE_STEPS = 1 << 30, STEPS_A_BYTE = 256, CALLOUT_STEPS = 16 };
enum { QUICK_LIMIT = 200, QUICK_REACH = 128 << 10, QUICK_TURNS = 61 };

struct text_pattern {
    translation translation;
    pcre2_code *metered, *atoms[MAX_ATOMS];
    pcre2_code *quick; /* NULL if the metered one has no callout, or is not native */
    bool native;       /* compiled to machine code, which some systems forbid */
};

struct matcher {
    pcre2_match_data *data;
    pcre2_match_context *context, *quick_context;
    pcre2_jit_stack *stack;
    int quick_turns;
    int64_t credit;            /* in steps */
    int64_t steps, most_steps; /* of the search under way */
    size_t start, place;       /* of its last callout */
    moiety_status status;
};

static moiety_status compile(pcre2_code **out, const char *text, uint32_t options,
                             moiety_error *err)
{
    pcre2_compile_context *context = pcre2_compile_context_create(NULL);
    if (!context) return FAIL_MEMORY(err);
    pcre2_set_newline(context, PCRE2_NEWLINE_LF);
    /* The shortcuts of PCRE2 10.42's machine code can backtrack into an atomic group. */
    const uint32_t shortcuts =
        strstr(text, "(?>") || strstr(text, "){") ? PCRE2_NO_START_OPTIMIZE : 0;
    int problem;
    PCRE2_SIZE offset;
    *out = pcre2_compile((PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED,
                         PCRE2_UTF | PCRE2_MULTILINE | shortcuts | options, &problem, &offset,
                         context);
    pcre2_compile_context_free(context);
    if (*out) return MOIETY_OK;
    if (problem == PCRE2_ERROR_HEAP_FAILED) return FAIL_MEMORY(err);
    PCRE2_UCHAR message[128];
    pcre2_get_error_message(problem, message, sizeof message);
    return REFUSE(err, "%s", (const char *)message);
}

static moiety_status compile_quick(text_pattern *p, moiety_error *err)
{
    if (!p->native || !strstr(p->translation.text.bytes, CALLOUT)) return MOIETY_OK;
    char *text = strdup(p->translation.text.bytes), *to = text;
    if (!text) return FAIL_MEMORY(err);
    for (const char *at = text; *at;) {
        if (strncmp(at, CALLOUT, strlen(CALLOUT)) == 0)
            at += strlen(CALLOUT);
        else
            *to++ = *at++;
    }
    *to = '\0';
    const moiety_status status = compile(&p->quick, text, PCRE2_ANCHORED, err);
    free(text);
    if (status || pcre2_jit_compile(p->quick, PCRE2_JIT_COMPLETE) == 0) return status;
    pcre2_code_free(p->quick);
    p->quick = NULL;
    return MOIETY_OK;
}

moiety_status pattern_compile(text_pattern **out, const char *text, size_t size, bool literal,
                              moiety_error *err)
{
    text_pattern *p = calloc(1, sizeof *p);
    *out = NULL;
    if (!p) return FAIL_MEMORY(err);
    const translation *t = &p->translation;
    moiety_status status = dialect_translate(&p->translation, text, size, literal, err);
    if (!status) status = compile(&p->metered, t->text.bytes, 0, err);
    for (size_t i = 0; !status && i < t->atoms.count; i++)
        status = compile(&p->atoms[i], t->atoms.items[i], 0, err);
    p->native = !status && pcre2_jit_compile(p->metered, PCRE2_JIT_COMPLETE) == 0;
    if (!status) status = compile_quick(p, err);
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
    pcre2_code_free(p->quick);
    for (int i = 0; i < MAX_ATOMS; i++) pcre2_code_free(p->atoms[i]);
    translation_free(&p->translation);
    free(p);
}

static int count_steps(pcre2_callout_block *callout, void *user)
{
    matcher *m = user;
    const size_t now = callout->current_position;
    if (callout->start_match != m->start) m->place = m->start = callout->start_match;
    m->steps += CALLOUT_STEPS + (int64_t)(now > m->place ? now - m->place : m->place - now);
    m->place = now;
    return m->steps > m->most_steps ? PCRE2_ERROR_CALLOUT : 0;
}

matcher *matcher_new(void)
{
    enum { HEAP_KIB = 256 << 10 };
    matcher *m = malloc(sizeof *m);
    if (!m) return NULL;
    *m = (matcher){pcre2_match_data_create(1, NULL), pcre2_match_context_create(NULL),
                   pcre2_match_context_create(NULL), .credit = FREE_STEPS};
    if (!m->data || !m->context || !m->quick_context) {
        matcher_free(m);
        return NULL;
    }
    pcre2_set_match_limit(m->context, UINT32_MAX);
    pcre2_set_heap_limit(m->context, HEAP_KIB);
    pcre2_set_callout(m->context, count_steps, m);
    pcre2_set_match_limit(m->quick_context, QUICK_LIMIT);
    return m;
}

void matcher_free(matcher *m)
{
    if (!m) return;
    pcre2_match_data_free(m->data);
    pcre2_match_context_free(m->context);
    pcre2_match_context_free(m->quick_context);
    pcre2_jit_stack_free(m->stack);
    free(m);
}

moiety_status matcher_status(const matcher *m, moiety_error *err)
{
    if (m->status != MOIETY_BAD_INPUT) return m->status ? FAIL_MEMORY(err) : MOIETY_OK;
    return REFUSE(err,
                  "a pattern of tokenizer.json backtracks past the limit of 2^30 steps and %d for "
                  "each byte, or past its stack; simplify the pattern's repeats",
                  STEPS_A_BYTE);
}

void matcher_renew(matcher *m)
{
    m->credit = FREE_STEPS;
    m->quick_turns = 0;
    m->status = MOIETY_OK;
}

/* Only a repeated group needs more than the machine's stack. Pages are touched as they are used. */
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
                               size_t from, bool stands_in)
{
    int outcome;
    do {
        m->steps = 0;
        m->most_steps = m->credit + STEPS_A_BYTE * (int64_t)(size - from);
        m->place = m->start = from;
        outcome = (p->native ? pcre2_jit_match : pcre2_match)(
            p->metered, (PCRE2_SPTR)text, size, from, PCRE2_NO_UTF_CHECK, m->data, m->context);
    } while (outcome == PCRE2_ERROR_JIT_STACKLIMIT && add_large_stack(m));
    const text_match found = outcome < 0 ? (text_match){size, size} : last_match(m);
    const int64_t turns = stands_in && found.start == from ? QUICK_TURNS : 1;
    m->credit += turns * (STEPS_A_BYTE * (int64_t)(found.end - from) - m->steps);
    if (outcome < PCRE2_ERROR_NOMATCH || m->credit < 0)
        m->status = outcome == PCRE2_ERROR_NOMEMORY ? MOIETY_NO_MEMORY : MOIETY_BAD_INPUT;
    return found;
}

text_match pattern_find(const text_pattern *p, matcher *m, const char *text, size_t size,
                        size_t from)
{
    if (m->status) return (text_match){size, size};
    const bool near = p->quick && size - from <= QUICK_REACH;
    const bool stands_in = near && ++m->quick_turns == QUICK_TURNS;
    if (stands_in) m->quick_turns = 0;
    if (near && !stands_in &&
        pcre2_jit_match(p->quick, (PCRE2_SPTR)text, size, from, 0, m->data, m->quick_context) >= 0)
        return last_match(m);
    return find_metered(p, m, text, size, from, stands_in);
}

static atom_set atoms_matching(const text_pattern *p, matcher *m, int32_t code)
{
    char bytes[4];
    const size_t size = utf8_encode(code, bytes);
    atom_set set = 0;
    for (size_t i = 0; i < p->translation.atoms.count; i++) {
        const int outcome = pcre2_match(p->atoms[i], (PCRE2_SPTR)bytes, size, 0, 0, m->data, NULL);
        if (outcome < PCRE2_ERROR_NOMATCH) m->status = MOIETY_NO_MEMORY;
        set |= (atom_set)(outcome >= 0) << i;
    }
    return set;
}

/* An attempt that starts before the cut sees past it only by trying an atom on `b` after one has
 * matched `a`. If all such tries fail, they fail at the end of a text as well. */
bool pattern_keeps_apart(const text_pattern *p, matcher *m, int32_t a, int32_t b,
                         matched verdicts[2])
{
    const translation *t = &p->translation;
    if (t->opaque) return false;
    const atom_set sets[2] = {atoms_matching(p, m, a), atoms_matching(p, m, b)};
    for (int i = 0; i < MAX_ATOMS; i++) {
        if (sets[0] >> i & 1 && t->follow[i] & sets[1]) return false;
    }
    const atom_set edges[2] = {t->whole.last, t->whole.first};
    for (int side = 0; side < 2; side++)
        verdicts[side] = sets[side] & t->whole.sure ? MATCHED_ALWAYS
                         : sets[side] & edges[side] ? MATCHED_MAYBE
                                                    : MATCHED_NEVER;
    return true;
}

uint64_t unicode_versions(void)
{
    char ours[32] = "";
    pcre2_config(PCRE2_CONFIG_UNICODE_VERSION, ours);
    const char *theirs = utf8proc_unicode_version();
    return checksum_of(ours, strlen(ours), checksum_of(theirs, strlen(theirs), 0));
}
