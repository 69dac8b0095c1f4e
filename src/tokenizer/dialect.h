/* Regular expressions in Oniguruma's dialect, as tokenizer.json has them: their text for PCRE2, and
 * which characters a match can hold side by side. */
#pragma once

#include "base/buffer.h"
#include "base/text.h"

/* An atom matches one character. A set of atoms has a bit for each. */
enum { MAX_ATOMS = 64 };
typedef uint64_t atom_set;

/* The text has this at the start of each group and after each repeat. All backtracking passes one,
 * so that its work can be counted. */
#define CALLOUT "(?C)"

typedef struct {
    atom_set first; /* may be tried on the first character */
    atom_set last;  /* may match the last character */
    atom_set sure;  /* a character that one of these matches makes the whole succeed */
    bool nullable;  /* may match no character */
    bool optional;  /* can always fall back to matching none */
} outline;

typedef struct {
    byte_buffer text;
    text_list atoms;            /* each a pattern for PCRE2 */
    atom_set follow[MAX_ATOMS]; /* what may be tried on the character after each */
    outline whole;
    bool opaque; /* it looks behind, or has too many atoms: the sets say nothing */
} translation;

/* A `literal` pattern matches its own text. What PCRE2 could not match alike is refused. Free it
 * even after a failure. */
moiety_status dialect_translate(translation *t, const char *pattern, size_t size, bool literal,
                                moiety_error *err);
void translation_free(translation *t);
