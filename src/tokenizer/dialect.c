/* Translating Oniguruma's regular expressions for PCRE2, by recursive descent. Only constructs that
 * are known to mean the same come through, and every class is spelled out in the library's Unicode.
 */
#include "tokenizer/dialect.h"

#include "tokenizer/unicode.h"

#include <ctype.h>

enum { LONGEST = 16 << 10, MAX_REQUIRED = 1000, DEEPEST = 50, UNBOUNDED = 1 << 20, A_SET = -1 };

typedef struct {
    translation *t;
    byte_buffer *out;
    const char *at, *end;
    int depth;
    bool caseless;
    const char *unsupported; /* the first such construct, by name */
} parser;

static const outline nothing = {.nullable = true, .optional = true}, condition = {.nullable = true};

static outline reject(parser *p, const char *construct)
{
    if (!p->unsupported) p->unsupported = construct;
    p->at = p->end;
    return nothing;
}

static bool comes(const parser *p, const char *text)
{
    return (size_t)(p->end - p->at) >= strlen(text) && memcmp(p->at, text, strlen(text)) == 0;
}

static bool accept(parser *p, const char *text)
{
    const bool there = comes(p, text);
    if (there) p->at += strlen(text);
    return there;
}

static void link_atoms(parser *p, atom_set before, atom_set after)
{
    for (int i = 0; i < MAX_ATOMS; i++) p->t->follow[i] |= before >> i & 1 ? after : 0;
}

static outline new_atom(parser *p, const char *text)
{
    text_list *atoms = &p->t->atoms;
    const char *flags = p->caseless ? "(?i)" : "(?-)";
    size_t i = 0;
    while (i < atoms->count &&
           (strncmp(atoms->items[i], flags, 4) != 0 || strcmp(atoms->items[i] + 4, text) != 0))
        i++;
    p->t->opaque |= i == MAX_ATOMS;
    if (i == MAX_ATOMS) return (outline){0};
    if (i == atoms->count && text_list_add(atoms, NULL, "%s%s", flags, text)) p->out->failed = true;
    const atom_set atom = (atom_set)1 << i;
    return (outline){atom, atom, atom};
}

/* Of what has been written from `start` on. */
static outline written_atom(parser *p, size_t start)
{
    return p->out->failed ? (outline){0} : new_atom(p, p->out->bytes + start);
}

static outline then(parser *p, outline x, outline y)
{
    link_atoms(p, x.last, y.first);
    return (outline){x.first | (x.nullable ? y.first : 0), y.last | (y.nullable ? x.last : 0),
                     (y.optional ? x.sure : 0) | (x.optional ? y.sure : 0),
                     x.nullable && y.nullable, x.optional && y.optional};
}

/* ---- Characters and classes ---- */

static void write_character(parser *p, int32_t code)
{
    if (p->caseless && code >= 0x80) reject(p, "a letter beyond ASCII in (?i:)");
    buffer_format(p->out, "\\x{%x}", (unsigned)code);
}

static int32_t read_hexadecimal(parser *p, int fewest, int most)
{
    int32_t code = 0, digits = 0;
    for (; digits < most && p->at < p->end && isxdigit((unsigned char)*p->at); digits++, p->at++)
        code = code * 16 + (*p->at <= '9' ? *p->at - '0' : (*p->at | 0x20) - 'a' + 10);
    if (digits < fewest) reject(p, "an unfinished hexadecimal escape");
    return code;
}

static void write_set(parser *p, const character_set *set, bool complement, bool in_class)
{
    if (p->caseless && *set->categories) reject(p, "a Unicode class in (?i:)");
    if (!in_class) buffer_format(p->out, complement ? "[^" : "[");
    set_add_members(p->out, set, complement && in_class);
    if (!in_class && set == &word_characters) /* Oniguruma's \w, outside a class alone */
        buffer_format(p->out, "\\xb2\\xb3\\xb9\\xbc-\\xbe");
    if (!in_class) buffer_format(p->out, "]");
}

static void write_property(parser *p, bool complement, bool in_class)
{
    char name[4] = "";
    const bool opens = accept(p, "{");
    complement ^= accept(p, "^");
    for (int i = 0; i < 3 && p->at < p->end && *p->at != '}'; i++) name[i] = *p->at++;
    if (opens && accept(p, "}") && is_category_name(name))
        write_set(p, &(character_set){name}, complement, in_class);
    else
        reject(p, "a \\p{} other than a general category, such as \\p{L} or \\p{Nd}");
}

/* Returns one character, or writes a set of them and returns A_SET. */
static int32_t read_member(parser *p, bool in_class)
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
    const int32_t code = utf8_next(&p->at), small = code | 0x20;
    if (!(small >= 'a' && small <= 'z') && !(code >= '0' && code <= '9')) return code;
    if (strchr(letters, code)) return controls[strchr(letters, code) - letters];
    switch (small) {
    case 'p': write_property(p, code != small, in_class); break;
    case 's': write_set(p, &white_space, code != small, in_class); break;
    case 'w': write_set(p, &word_characters, code != small, in_class); break;
    case 'd': write_set(p, &(character_set){"Nd"}, code != small, in_class); break;
    default: reject(p, "a back reference or a rare escape");
    }
    return A_SET;
}

/* After its [ and ^. A class within a class adds to it. */
static void write_class_members(parser *p)
{
    int open = 1;
    for (bool first = true; open;) {
        if (p->at == p->end || comes(p, "&&") || comes(p, "[:") || comes(p, "[^")) {
            reject(p, "a class that is unclosed, or that holds &&, [: or [^");
            return;
        }
        const int change = accept(p, "[") ? 1 : !first && accept(p, "]") ? -1 : 0;
        open += change;
        first = change > 0;
        const int32_t code = change ? A_SET : read_member(p, true);
        if (code == A_SET) continue;
        write_character(p, code);
        if (comes(p, "-]") || comes(p, "-[") || !accept(p, "-")) continue;
        buffer_format(p->out, "-");
        const int32_t last = read_member(p, true);
        if (last == A_SET) reject(p, "a range that ends in a class");
        write_character(p, last);
    }
}

/* Ignoring case, Oniguruma also matches ss, st, ff, fi and fl as single characters. */
static bool starts_ligature(const parser *p)
{
    if (!p->caseless || p->end - p->at < 2) return false;
    const int first = p->at[0] | 0x20, second = p->at[1] | 0x20;
    return (first == 's' && strchr("st", second)) || (first == 'f' && strchr("fil", second));
}

static outline parse_character(parser *p)
{
    const size_t start = p->out->size;
    if (accept(p, "[")) {
        if (p->caseless && comes(p, "^")) reject(p, "a negated class in (?i:)");
        buffer_format(p->out, accept(p, "^") ? "[^" : "[");
        write_class_members(p);
        buffer_format(p->out, "]");
    } else if (accept(p, ".")) {
        buffer_format(p->out, "[^\\n]");
    } else {
        if (starts_ligature(p)) reject(p, "letters that have a ligature in (?i:)");
        const int32_t code = read_member(p, false);
        if (code != A_SET) write_character(p, code);
    }
    return p->unsupported ? nothing : written_atom(p, start);
}

/* ---- Groups and repeats ---- */

static outline parse_choices(parser *p);

/* After its (. */
static outline parse_group(parser *p)
{
    const char *start = p->at;
    const bool outer_caseless = p->caseless;
    const bool ahead = accept(p, "?=") || accept(p, "?!");
    const bool is_async = !ahead && (accept(p, "?<=") || accept(p, "?<!"));
    const bool atomic = p->at == start && accept(p, "?>");
    p->caseless |= p->at == start && accept(p, "?i:");
    if (p->at == start && !accept(p, "?:") && comes(p, "?"))
        return reject(p, "a named group, or a flag other than (?i:)");
    if (++p->depth > DEEPEST) return reject(p, "groups that nest too deep");
    buffer_format(p->out, "(%.*s" CALLOUT, p->at > start ? (int)(p->at - start) : 2,
                  p->at > start ? start : "?:");
    outline inner = parse_choices(p);
    if (!accept(p, ")")) return reject(p, "an unclosed group");
    buffer_format(p->out, ")");
    p->depth--;
    p->caseless = outer_caseless;
    p->t->opaque |= is_async;
    inner.optional &= !atomic;
    return ahead || is_async ? (outline){inner.first, .nullable = true} : inner;
}

/* An anchor at an end depends on the next character, whichever that is. */
static outline parse_item(parser *p)
{
    const char *start = p->at;
    if (accept(p, "(")) return parse_group(p);
    if (comes(p, "*") || comes(p, "+") || comes(p, "?")) return reject(p, "a repeat of nothing");
    const bool at_end = accept(p, "$") || accept(p, "\\z") || accept(p, "\\Z");
    if (!at_end && !accept(p, "^") && !accept(p, "\\A")) return parse_character(p);
    buffer_format(p->out, "%.*s", (int)(p->at - start), start);
    p->t->opaque |= !at_end || p->at[-1] == 'Z';
    return at_end ? (outline){new_atom(p, "(?s:.)").first, .nullable = true} : condition;
}

static int read_count(parser *p, int absent)
{
    int count = -1;
    for (; p->at < p->end && isdigit((unsigned char)*p->at) && count < UNBOUNDED; p->at++)
        count = (count < 0 ? 0 : 10 * count) + *p->at - '0';
    return count < 0 ? absent : count;
}

/* Braces that hold no count are ordinary characters. */
static bool read_repeat(parser *p, int *fewest, int *most)
{
    const char *start = p->at;
    *fewest = comes(p, "+");
    *most = comes(p, "?") ? 1 : UNBOUNDED;
    if (accept(p, "?") || accept(p, "*") || accept(p, "+")) return true;
    if (comes(p, "{}") || comes(p, "{,}") || !accept(p, "{")) return false;
    *fewest = read_count(p, 0);
    *most = accept(p, ",") ? read_count(p, UNBOUNDED) : *fewest;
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

/* Unlike in PCRE2, a + after braces and a ? after an exact count are repeats of their own. */
static outline parse_repeats(parser *p)
{
    const size_t start = p->out->size;
    outline item = parse_item(p);
    int fewest, most;
    const char *at = p->at;
    for (bool again = false; read_repeat(p, &fewest, &most); again = true, at = p->at) {
        const bool exact = *at == '{' && !memchr(at, ',', (size_t)(p->at - at));
        const bool lazy = !exact && accept(p, "?");
        const bool possessive = !lazy && *at != '{' && accept(p, "+");
        if (again) wrap_in_group(p->out, start);
        buffer_format(p->out, most == UNBOUNDED ? "{%d," : "{%d,%d", fewest, most);
        buffer_format(p->out, "}%s" CALLOUT, lazy ? "?" : possessive ? "+" : "");
        if (fewest > MAX_REQUIRED) return reject(p, "a repeat of more than the limit of 1000");
        if (most > 1) link_atoms(p, item.last, item.first);
        if (fewest > 1 || most == 0) item.sure = 0;
        item.nullable |= fewest == 0;
        item.optional = (item.optional || fewest == 0) && !possessive;
    }
    return item;
}

static outline parse_choices(parser *p)
{
    outline all = {0};
    for (;;) {
        outline one = nothing;
        while (p->at < p->end && !comes(p, "|") && !comes(p, ")"))
            one = then(p, one, parse_repeats(p));
        all = (outline){all.first | one.first, all.last | one.last, all.sure | one.sure,
                        all.nullable || one.nullable, all.optional || one.optional};
        if (!accept(p, "|")) return all;
        buffer_format(p->out, "|");
    }
}

static outline parse_literal(parser *p)
{
    outline all = nothing;
    while (p->at < p->end) {
        const size_t start = p->out->size;
        write_character(p, utf8_next(&p->at));
        all = then(p, all, written_atom(p, start));
    }
    return all;
}

moiety_status dialect_translate(translation *t, const char *pattern, size_t size, bool literal,
                                moiety_error *err)
{
    *t = (translation){0};
    if (size > LONGEST)
        return REFUSE(err, "more than the limit of %d bytes are not supported", LONGEST);
    parser p = {t, &t->text, pattern, pattern + size};
    t->whole = literal ? parse_literal(&p) : parse_choices(&p);
    if (p.at < p.end) reject(&p, "an unopened group");
    if (t->whole.nullable) reject(&p, "a match of no characters");
    if (p.unsupported) return REFUSE(err, "%s is not supported", p.unsupported);
    return buffer_status(&t->text, err);
}

void translation_free(translation *t)
{
    buffer_free(&t->text);
    text_list_clear(&t->atoms);
}
