/* Translates the Oniguruma regular expressions of tokenizer.json to PCRE2, and computes their
 * first, last and follow sets, as in the Glushkov construction. The sets tell which characters can
 * be adjacent in a match. */
#pragma once

#include "base/buffer.h"
#include "base/text.h"

/* An atom is a subexpression that matches one character. An atom_set has one bit per atom. */
enum { MAX_ATOMS = 64 };
typedef uint64_t atom_set;

/* The translated regex has this callout at the start of each group and after each quantifier. All
 * backtracking passes a callout, so the callouts can count the work of a search. */
#define CALLOUT "(?C)"

typedef struct {
    atom_set first; /* These atoms may be tried on the first character. */
    atom_set last;  /* These atoms may match the last character. */
    /* If one of these atoms matches the first character, the whole expression is certain to
     * match. */
    atom_set sufficient;
    bool nullable; /* Whether the expression can match the empty string. */
    /* Whether the expression can always backtrack to an empty match. A lookaround, an anchor, an
     * atomic group or a possessive quantifier cannot. */
    bool can_match_empty_anywhere;
} regex_sets;

typedef struct {
    byte_buffer text;
    text_list atoms; /* Each atom is a PCRE2 pattern of its own. */
    /* follow[i] has the atoms that may be tried on the character after atom i has matched. */
    atom_set follow[MAX_ATOMS];
    regex_sets sets;
    /* Whether the sets are incomplete, because the regex has a lookbehind, an anchor that they
     * cannot express, or more than MAX_ATOMS atoms. */
    bool sets_unusable;
} regex_translation;

/* A `literal` pattern matches its own text. A construct that PCRE2 could match differently is
 * rejected. Free `t` even after a failure. */
moiety_status regex_translate(regex_translation *t, const char *pattern, size_t size, bool literal,
                              moiety_error *err);
void regex_translation_free(regex_translation *t);
