/* Compiles and searches for the patterns of a tokenizer.json, which are literal strings or regular
 * expressions. No accepted pattern matches the empty string. */
#pragma once

#include "base/error.h"

typedef struct text_pattern text_pattern;
/* A matcher is one thread's search state. It works with any pattern. */
typedef struct matcher matcher;

moiety_status pattern_compile(text_pattern **out, const char *text, size_t size, bool literal,
                              moiety_error *err);
void pattern_free(text_pattern *p);

matcher *matcher_new(void); /* matcher_new returns NULL if allocation fails. */
void matcher_free(matcher *m);

/* The searches of a matcher share a budget: a fixed number of steps, plus some steps per byte of
 * progress. After the budget is spent or an allocation fails, searches find nothing, and
 * matcher_status returns the error until matcher_reset is called. */
moiety_status matcher_status(const matcher *m, moiety_error *err);
void matcher_reset(matcher *m);

typedef struct {
    size_t start, end;
} text_match;

/* Returns the first match at or after the offset `from`, or else an empty match at the text's
 * end. */
text_match pattern_find(const text_pattern *p, matcher *m, const char *text, size_t size,
                        size_t from);

/* Whether a character next to a chunk boundary is part of a match. */
typedef enum { MATCHED_NEVER, MATCHED_MAYBE, MATCHED_ALWAYS } match_coverage;

/* Whether every text in which `b` follows `a` keeps its matches when it is divided between them. If
 * so, `coverage` is set for `a` and for `b`. */
bool pattern_allows_boundary(const text_pattern *p, matcher *m, int32_t a, int32_t b,
                             match_coverage coverage[2]);

/* Returns a hash of the Unicode versions that PCRE2 and utf8proc implement. */
uint64_t unicode_versions_hash(void);
