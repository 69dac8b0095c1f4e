/* Matching patterns, through PCRE2. */
#include "tokenizer/pattern.h"

#include "base/checksum.h"
#include "formats/utf8.h"
#include "tokenizer/dialect.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>
#include <utf8proc.h>

struct text_pattern {
    translation translation;
    pcre2_code *code, *atoms[MAX_ATOMS];
    bool native; /* compiled to machine code, which some systems forbid */
};

struct matcher {
    pcre2_match_data *data;
    pcre2_match_context *context;
    pcre2_jit_stack *stack;
    bool failed;
};

static moiety_status compile(pcre2_code **out, const char *text, moiety_error *err)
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
                         PCRE2_UTF | PCRE2_MULTILINE | shortcuts, &problem, &offset, context);
    pcre2_compile_context_free(context);
    if (*out) return MOIETY_OK;
    PCRE2_UCHAR message[128];
    pcre2_get_error_message(problem, message, sizeof message);
    return REFUSE(err, "%s", (const char *)message);
}

moiety_status pattern_compile(text_pattern **out, const char *text, size_t size, bool literal,
                              moiety_error *err)
{
    text_pattern *p = calloc(1, sizeof *p);
    *out = NULL;
    if (!p) return FAIL_MEMORY(err);
    const translation *t = &p->translation;
    moiety_status status = dialect_translate(&p->translation, text, size, literal, err);
    if (!status) status = compile(&p->code, t->text.bytes, err);
    for (size_t i = 0; !status && i < t->atoms.count; i++)
        status = compile(&p->atoms[i], t->atoms.items[i], err);
    if (status) {
        pattern_free(p);
        return status;
    }
    p->native = pcre2_jit_compile(p->code, PCRE2_JIT_COMPLETE) == 0;
    *out = p;
    return MOIETY_OK;
}

void pattern_free(text_pattern *p)
{
    if (!p) return;
    pcre2_code_free(p->code);
    for (int i = 0; i < MAX_ATOMS; i++) pcre2_code_free(p->atoms[i]);
    translation_free(&p->translation);
    free(p);
}

matcher *matcher_new(void)
{
    matcher *m = malloc(sizeof *m);
    if (!m) return NULL;
    *m = (matcher){pcre2_match_data_create(1, NULL), pcre2_match_context_create(NULL)};
    if (m->data && m->context && pcre2_set_match_limit(m->context, UINT32_MAX) == 0) return m;
    matcher_free(m);
    return NULL;
}

void matcher_free(matcher *m)
{
    if (!m) return;
    pcre2_match_data_free(m->data);
    pcre2_match_context_free(m->context);
    pcre2_jit_stack_free(m->stack);
    free(m);
}

bool matcher_failed(const matcher *m)
{
    return m->failed;
}

/* Only a repeated group needs more than the machine's stack. Pages are touched as they are used. */
static bool add_large_stack(matcher *m)
{
    if (m->stack) return false;
    m->stack = pcre2_jit_stack_create(1 << 20, (size_t)1 << 31, NULL);
    pcre2_jit_stack_assign(m->context, NULL, m->stack);
    return m->stack;
}

text_match pattern_find(const text_pattern *p, matcher *m, const char *text, size_t size,
                        size_t from)
{
    int outcome;
    do {
        outcome = (p->native ? pcre2_jit_match : pcre2_match)(
            p->code, (PCRE2_SPTR)text, size, from, PCRE2_NO_UTF_CHECK, m->data, m->context);
    } while (outcome == PCRE2_ERROR_JIT_STACKLIMIT && add_large_stack(m));
    m->failed |= outcome < PCRE2_ERROR_NOMATCH;
    const PCRE2_SIZE *found = pcre2_get_ovector_pointer(m->data);
    return outcome < 0 ? (text_match){size, size} : (text_match){found[0], found[1]};
}

static atom_set atoms_matching(const text_pattern *p, matcher *m, int32_t code)
{
    char bytes[4];
    const size_t size = utf8_encode(code, bytes);
    atom_set set = 0;
    for (size_t i = 0; i < p->translation.atoms.count; i++) {
        const int outcome = pcre2_match(p->atoms[i], (PCRE2_SPTR)bytes, size, 0, 0, m->data, NULL);
        m->failed |= outcome < PCRE2_ERROR_NOMATCH;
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
