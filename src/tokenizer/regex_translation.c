/* Translates an Oniguruma regular expression to PCRE2 by recursive descent.
 *
 * Only constructs that are known to mean the same in both engines are accepted. Every character
 * class is expanded according to the Unicode version of the tokenizers library. */
#include "tokenizer/regex_translation.h"

#include "tokenizer/unicode.h"

#include <ctype.h>

enum {
    MAX_PATTERN_BYTES = 16 << 10,
    MAX_MIN_REPEATS = 1000,
    MAX_GROUP_DEPTH = 50,
    UNBOUNDED = 1 << 20,
    IS_CHARACTER_SET = -1
};

typedef struct {
    regex_translation *t;
    byte_buffer *out;
    const char *at, *end;
    int depth;
    bool caseless;
    const char *unsupported; /* This describes the first unsupported construct, or is NULL. */
} parser;

static const regex_sets empty_regex = {.nullable = true, .can_match_empty_anywhere = true},
                        zero_width_assertion = {.nullable = true};

static regex_sets reject(parser *p, const char *construct)
{
    if (!p->unsupported) p->unsupported = construct;
    p->at = p->end;
    return empty_regex;
}

static bool peek(const parser *p, const char *text)
{
    return (size_t)(p->end - p->at) >= strlen(text) && memcmp(p->at, text, strlen(text)) == 0;
}

static bool accept(parser *p, const char *text)
{
    const bool found = peek(p, text);
    if (found) p->at += strlen(text);
    return found;
}

static void add_to_follow_sets(parser *p, atom_set before, atom_set after)
{
    for (int i = 0; i < MAX_ATOMS; i++) p->t->follow[i] |= before >> i & 1 ? after : 0;
}

static regex_sets new_atom(parser *p, const char *text)
{
    text_list *atoms = &p->t->atoms;
    const char *flags = p->caseless ? "(?i)" : "(?-)";
    size_t i = 0;
    while (i < atoms->count &&
           (strncmp(atoms->items[i], flags, 4) != 0 || strcmp(atoms->items[i] + 4, text) != 0))
        i++;
    p->t->sets_unusable |= i == MAX_ATOMS;
    if (i == MAX_ATOMS) return (regex_sets){0};
    if (i == atoms->count && text_list_add(atoms, NULL, "%s%s", flags, text)) p->out->failed = true;
    const atom_set atom = (atom_set)1 << i;
    return (regex_sets){atom, atom, atom};
}

/* Registers the output from the offset `start` on as an atom. */
static regex_sets atom_from_output(parser *p, size_t start)
{
    return p->out->failed ? (regex_sets){0} : new_atom(p, p->out->bytes + start);
}

static regex_sets concatenate(parser *p, regex_sets x, regex_sets y)
{
    add_to_follow_sets(p, x.last, y.first);
    return (regex_sets){x.first | (x.nullable ? y.first : 0), y.last | (y.nullable ? x.last : 0),
                        (y.can_match_empty_anywhere ? x.sufficient : 0) |
                            (x.can_match_empty_anywhere ? y.sufficient : 0),
                        x.nullable && y.nullable,
                        x.can_match_empty_anywhere && y.can_match_empty_anywhere};
}

/* ---- Characters and classes ---- */

static void write_character(parser *p, int32_t code)
{
    if (p->caseless && code >= 0x80) reject(p, "a non-ASCII character in (?i:)");
    buffer_format(p->out, "\\x{%x}", (unsigned)code);
}

static int32_t read_hexadecimal(parser *p, int min_count, int max_count)
{
    int32_t code = 0, digits = 0;
    for (; digits < max_count && p->at < p->end && isxdigit((unsigned char)*p->at);
         digits++, p->at++)
        code = code * 16 + (*p->at <= '9' ? *p->at - '0' : (*p->at | 0x20) - 'a' + 10);
    if (digits < min_count) reject(p, "an unfinished hexadecimal escape");
    return code;
}

static void write_set(parser *p, const character_set *set, bool complement, bool in_class)
{
    if (p->caseless && *set->categories) reject(p, "a Unicode class in (?i:)");
    if (!in_class) buffer_format(p->out, complement ? "[^" : "[");
    character_set_to_pcre2(p->out, set, complement && in_class);
    /* Oniguruma's \w also has these superscripts and fractions, but only outside a class. */
    if (!in_class && set == &word_characters) buffer_format(p->out, "\\xb2\\xb3\\xb9\\xbc-\\xbe");
    if (!in_class) buffer_format(p->out, "]");
}

static void write_property(parser *p, bool complement, bool in_class)
{
    char name[4] = "";
    const bool has_brace = accept(p, "{");
    complement ^= accept(p, "^");
    for (int i = 0; i < 3 && p->at < p->end && *p->at != '}'; i++) name[i] = *p->at++;
    const bool is_han = strcmp(name, "Han") == 0;
    if (has_brace && accept(p, "}") && (is_han || is_category_name(name)))
        write_set(p, is_han ? &han_script : &(character_set){name}, complement, in_class);
    else
        reject(p, "a \\p{} other than \\p{Han} or a general category, such as \\p{L} or \\p{Nd}");
}

/* Returns the next character. If an escape such as \s stands for a set, writes the set to the
 * output and returns IS_CHARACTER_SET. */
static int32_t read_character_or_set(parser *p, bool in_class)
{
    static const char letters[] = "tnvfrae", controls[] = "\t\n\v\f\r\a\033";
    if (!accept(p, "\\") || p->at == p->end) return p->at < p->end ? utf8_next(&p->at) : '\\';
    if (accept(p, "u")) return read_hexadecimal(p, 4, 4);
    if (accept(p, "x")) {
        const bool braces = accept(p, "{");
        const int32_t code = read_hexadecimal(p, 1, braces ? 6 : 2);
        if (braces ? !accept(p, "}") : code >= 0x80) reject(p, "an escape for part of a character");
        return code;
    }
    const int32_t code = utf8_next(&p->at), lowercase = code | 0x20;
    if (!(lowercase >= 'a' && lowercase <= 'z') && !(code >= '0' && code <= '9')) return code;
    if (strchr(letters, code)) return controls[strchr(letters, code) - letters];
    switch (lowercase) {
    case 'p': write_property(p, code != lowercase, in_class); break;
    case 's': write_set(p, &white_space, code != lowercase, in_class); break;
    case 'w': write_set(p, &word_characters, code != lowercase, in_class); break;
    case 'd': write_set(p, &(character_set){"Nd"}, code != lowercase, in_class); break;
    default: reject(p, "a backreference or an uncommon escape");
    }
    return IS_CHARACTER_SET;
}

/* PCRE2 cannot intersect classes. So this translates a whole class of the form
 * [\p{Lu}\p{M}&&[^\p{Han}]] after its opening [, or returns false for any other class. */
static bool write_categories_without_han(parser *p)
{
    const char *start = p->at;
    char names[96] = "";
    for (size_t length = 0; length + 3 < sizeof names && accept(p, "\\p{");) {
        char *name = names + length;
        while (names + length < name + 2 && p->at < p->end && *p->at != '}')
            names[length++] = *p->at++;
        if (!is_category_name(name) || !accept(p, "}")) break;
        if (!p->caseless && accept(p, "&&[^\\p{Han}]]")) {
            buffer_format(p->out, "[");
            character_difference_to_pcre2(p->out, &(character_set){names}, &han_script);
            buffer_format(p->out, "]");
            return true;
        }
        names[length++] = ' ';
    }
    p->at = start;
    return false;
}

/* Translates a character class after its opening [ or [^. A nested class adds its members. */
static void write_class_members(parser *p)
{
    int depth = 1;
    for (bool first = true; depth;) {
        if (p->at == p->end || peek(p, "&&") || peek(p, "[:") || peek(p, "[^")) {
            reject(p, "a class that is unclosed, or that holds &&, [: or [^");
            return;
        }
        const int depth_change = accept(p, "[") ? 1 : !first && accept(p, "]") ? -1 : 0;
        depth += depth_change;
        first = depth_change > 0;
        const int32_t code = depth_change ? IS_CHARACTER_SET : read_character_or_set(p, true);
        if (code == IS_CHARACTER_SET) continue;
        write_character(p, code);
        if (peek(p, "-]") || peek(p, "-[") || !accept(p, "-")) continue;
        buffer_format(p->out, "-");
        const int32_t last = read_character_or_set(p, true);
        if (last == IS_CHARACTER_SET) reject(p, "a range that ends in a class");
        write_character(p, last);
    }
}

/* When it ignores case, Oniguruma also matches ss, st, ff, fi and fl against single characters. */
static bool starts_ligature(const parser *p)
{
    if (!p->caseless || p->end - p->at < 2) return false;
    const int first = p->at[0] | 0x20, second = p->at[1] | 0x20;
    return (first == 's' && strchr("st", second)) || (first == 'f' && strchr("fil", second));
}

static regex_sets parse_character(parser *p)
{
    const size_t start = p->out->size;
    if (accept(p, "[")) {
        if (write_categories_without_han(p)) return atom_from_output(p, start);
        if (p->caseless && peek(p, "^")) reject(p, "a negated class in (?i:)");
        buffer_format(p->out, accept(p, "^") ? "[^" : "[");
        write_class_members(p);
        buffer_format(p->out, "]");
    } else if (accept(p, ".")) {
        buffer_format(p->out, "[^\\n]");
    } else {
        if (starts_ligature(p)) reject(p, "a pair of letters that has a ligature in (?i:)");
        const int32_t code = read_character_or_set(p, false);
        if (code != IS_CHARACTER_SET) write_character(p, code);
    }
    return p->unsupported ? empty_regex : atom_from_output(p, start);
}

/* ---- Groups and quantifiers ---- */

static regex_sets parse_alternation(parser *p);

/* Translates a group after its opening parenthesis. */
static regex_sets parse_group(parser *p)
{
    const char *start = p->at;
    const bool outer_caseless = p->caseless;
    const bool is_lookahead = accept(p, "?=") || accept(p, "?!");
    const bool is_lookbehind = !is_lookahead && (accept(p, "?<=") || accept(p, "?<!"));
    const bool atomic = p->at == start && accept(p, "?>");
    p->caseless |= p->at == start && accept(p, "?i:");
    if (p->at == start && !accept(p, "?:") && peek(p, "?"))
        return reject(p, "a named group, or a flag other than (?i:)");
    if (++p->depth > MAX_GROUP_DEPTH) return reject(p, "nesting groups this deeply");
    buffer_format(p->out, "(%.*s" CALLOUT, p->at > start ? (int)(p->at - start) : 2,
                  p->at > start ? start : "?:");
    regex_sets inner = parse_alternation(p);
    if (!accept(p, ")")) return reject(p, "an unclosed group");
    buffer_format(p->out, ")");
    p->depth--;
    p->caseless = outer_caseless;
    p->t->sets_unusable |= is_lookbehind;
    inner.can_match_empty_anywhere &= !atomic;
    return is_lookahead || is_lookbehind ? (regex_sets){inner.first, .nullable = true} : inner;
}

/* An end anchor inspects the next character, so it counts as an atom that matches any character. */
static regex_sets parse_item(parser *p)
{
    const char *start = p->at;
    if (accept(p, "(")) return parse_group(p);
    if (peek(p, "*") || peek(p, "+") || peek(p, "?"))
        return reject(p, "a quantifier with nothing to repeat");
    const bool at_end = accept(p, "$") || accept(p, "\\z") || accept(p, "\\Z");
    if (!at_end && !accept(p, "^") && !accept(p, "\\A")) return parse_character(p);
    buffer_format(p->out, "%.*s", (int)(p->at - start), start);
    p->t->sets_unusable |= !at_end || p->at[-1] == 'Z';
    return at_end ? (regex_sets){new_atom(p, "(?s:.)").first, .nullable = true}
                  : zero_width_assertion;
}

static int read_count(parser *p, int default_count)
{
    int count = -1;
    for (; p->at < p->end && isdigit((unsigned char)*p->at) && count < UNBOUNDED; p->at++)
        count = (count < 0 ? 0 : 10 * count) + *p->at - '0';
    return count < 0 ? default_count : count;
}

/* Braces that contain no count are literal characters. */
static bool read_quantifier(parser *p, int *min_count, int *max_count)
{
    const char *start = p->at;
    *min_count = peek(p, "+");
    *max_count = peek(p, "?") ? 1 : UNBOUNDED;
    if (accept(p, "?") || accept(p, "*") || accept(p, "+")) return true;
    if (peek(p, "{}") || peek(p, "{,}") || !accept(p, "{")) return false;
    *min_count = read_count(p, 0);
    *max_count = accept(p, ",") ? read_count(p, UNBOUNDED) : *min_count;
    if (accept(p, "}")) return true;
    p->at = start;
    return false;
}

static void wrap_in_group(byte_buffer *out, size_t start)
{
    buffer_format(out, ")(?:");
    if (out->failed) return;
    memmove(out->bytes + start + 3, out->bytes + start, out->size - start - 3);
    memcpy(out->bytes + start, "(?:", 3);
}

/* In Oniguruma, a + after braces and a ? after an exact count are separate quantifiers. PCRE2 would
 * read them as possessive and lazy modifiers. */
static regex_sets parse_quantified(parser *p)
{
    const size_t start = p->out->size;
    regex_sets item = parse_item(p);
    int min_count, max_count;
    const char *at = p->at;
    for (bool is_nested = false; read_quantifier(p, &min_count, &max_count);
         is_nested = true, at = p->at) {
        const bool exact = *at == '{' && !memchr(at, ',', (size_t)(p->at - at));
        const bool lazy = !exact && accept(p, "?");
        const bool possessive = !lazy && *at != '{' && accept(p, "+");
        if (is_nested) wrap_in_group(p->out, start);
        buffer_format(p->out, max_count == UNBOUNDED ? "{%d," : "{%d,%d", min_count, max_count);
        buffer_format(p->out, "}%s" CALLOUT, lazy ? "?" : possessive ? "+" : "");
        if (min_count > MAX_MIN_REPEATS)
            return reject(p, "a minimum repeat count above the limit of 1000");
        if (max_count > 1) add_to_follow_sets(p, item.last, item.first);
        if (min_count > 1 || max_count == 0) item.sufficient = 0;
        item.nullable |= min_count == 0;
        item.can_match_empty_anywhere =
            (item.can_match_empty_anywhere || min_count == 0) && !possessive;
    }
    return item;
}

static regex_sets parse_alternation(parser *p)
{
    regex_sets all = {0};
    for (;;) {
        regex_sets alternative = empty_regex;
        while (p->at < p->end && !peek(p, "|") && !peek(p, ")"))
            alternative = concatenate(p, alternative, parse_quantified(p));
        all = (regex_sets){all.first | alternative.first, all.last | alternative.last,
                           all.sufficient | alternative.sufficient,
                           all.nullable || alternative.nullable,
                           all.can_match_empty_anywhere || alternative.can_match_empty_anywhere};
        if (!accept(p, "|")) return all;
        buffer_format(p->out, "|");
    }
}

static regex_sets parse_literal(parser *p)
{
    regex_sets all = empty_regex;
    while (p->at < p->end) {
        const size_t start = p->out->size;
        write_character(p, utf8_next(&p->at));
        all = concatenate(p, all, atom_from_output(p, start));
    }
    return all;
}

moiety_status regex_translate(regex_translation *t, const char *pattern, size_t size, bool literal,
                              moiety_error *err)
{
    *t = (regex_translation){0};
    if (size > MAX_PATTERN_BYTES)
        return REFUSE(err, "the pattern is longer than the limit of %d bytes", MAX_PATTERN_BYTES);
    parser p = {t, &t->text, pattern, pattern + size};
    t->sets = literal ? parse_literal(&p) : parse_alternation(&p);
    if (p.at < p.end) reject(&p, "an unmatched closing parenthesis");
    if (t->sets.nullable) reject(&p, "a pattern that can match the empty string");
    if (p.unsupported) return REFUSE(err, "%s is not supported", p.unsupported);
    return buffer_status(&t->text, err);
}

void regex_translation_free(regex_translation *t)
{
    buffer_free(&t->text);
    text_list_clear(&t->atoms);
}
