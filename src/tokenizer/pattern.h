/* The patterns of a tokenizer.json, compiled. No pattern matches an empty text. */
#pragma once

#include "base/error.h"

typedef struct text_pattern text_pattern;
typedef struct matcher matcher; /* one thread's memory for any pattern */

moiety_status pattern_compile(text_pattern **out, const char *text, size_t size, bool literal,
                              moiety_error *err);
void pattern_free(text_pattern *p);

matcher *matcher_new(void); /* NULL without memory */
void matcher_free(matcher *m);

/* Searches together may take a fixed number of steps, and some more for each byte that they pass.
 * Past that, or without memory, they find nothing, and the status says so until it is renewed. */
moiety_status matcher_status(const matcher *m, moiety_error *err);
void matcher_renew(matcher *m);

typedef struct {
    size_t start, end;
} text_match;

/* The first match from `from` on; or else an empty one at the end of the text. */
text_match pattern_find(const text_pattern *p, matcher *m, const char *text, size_t size,
                        size_t from);

typedef enum { MATCHED_NEVER, MATCHED_MAYBE, MATCHED_ALWAYS } matched;

/* True if any text in which `b` follows `a` has the same matches when it is cut between them. Then
 * says whether each of the two is part of a match. */
bool pattern_keeps_apart(const text_pattern *p, matcher *m, int32_t a, int32_t b,
                         matched verdicts[2]);

/* Tells apart the versions of Unicode that the system's libraries know. */
uint64_t unicode_versions(void);
