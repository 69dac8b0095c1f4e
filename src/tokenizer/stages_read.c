/* The normalisers and pre-tokenisers of a tokenizer.json, as stages. */
#include "tokenizer/stages.h"

#include "tokenizer/parts.h"

#define GPT2_WORDS                                                                                 \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
#define WORDS_AND_SIGNS "[\\w\\u200c\\u200d]+|[^\\w\\u200c\\u200d\\s]+"

/* With the numbers of Unicode 17. */
#define DIGIT "[\\p{N}\\x{11de0}-\\x{11de9}\\x{16ff4}-\\x{16ff6}]"

/* All of ASCII's signs, and the punctuation of Unicode 8. */
static const char punctuation[] =
    "[!-/:-@\\[-`{-~]|[\\x{166d}\\x{111c9}]|(?!["
    "\\x{61d}\\x{9fd}-\\x{a76}\\x{c77}-\\x{c84}\\x{1b4e}-\\x{1b4f}"
    "\\x{1b7d}-\\x{1b7f}\\x{2e43}-\\x{2e5d}\\x{10d6e}-\\x{10f89}\\x{113d4}-\\x{1145d}"
    "\\x{11660}-\\x{116b9}\\x{1183b}-\\x{11fff}\\x{12ff1}-\\x{12ff2}\\x{16d6d}-\\x{16fe2}"
    "\\x{1e5ff}-\\x{1e95f}"
    "])\\p{P}";

static const char *const split_rules[] = {"Isolated",       "Removed",    "MergedWithPrevious",
                                          "MergedWithNext", "Contiguous", NULL};

moiety_status stages_add(stage_list *list, text_stage stage, moiety_error *err)
{
    if (list->count == MAX_STAGES) {
        pattern_free(stage.pattern);
        return REFUSE(err, "more than %d steps are not supported" USE_NPY, MAX_STAGES);
    }
    list->stages[list->count++] = stage;
    return MOIETY_OK;
}

void stages_free(stage_list *list)
{
    while (list->count) pattern_free(list->stages[--list->count].pattern);
}

static moiety_status add_with_pattern(stage_list *list, text_stage stage, text_span pattern,
                                      bool literal, moiety_error *err)
{
    const moiety_status status =
        pattern_compile(&stage.pattern, pattern.bytes, pattern.size, literal, err);
    return status ? status : stages_add(list, stage, err);
}

static moiety_status add_split(stage_list *list, const char *regex, split_rule rule, bool invert,
                               moiety_error *err)
{
    return add_with_pattern(list, (text_stage){STAGE_SPLIT, .rule = rule, .invert = invert},
                            (text_span){regex, strlen(regex)}, false, err);
}

/* ---- Normalisers ---- */

static moiety_status read_form(void *list, const json_object *part, moiety_error *err)
{
    static const char *const forms[] = {"NFC",       "NFD",          "NFKC", "NFKD",
                                        "Lowercase", "StripAccents", NULL};
    int form;
    const moiety_status status = part_choice(&form, part, "type", forms, err);
    return status ? status
                  : stages_add(list, (text_stage){STAGE_FORM, .form = (normal_form)form}, err);
}

static moiety_status read_strip(void *list, const json_object *part, moiety_error *err)
{
    const text_stage strip = {STAGE_STRIP, .left = part_flag(part, "strip_left", false),
                              .right = part_flag(part, "strip_right", false)};
    return stages_add(list, strip, err);
}

static moiety_status read_prepend(void *list, const json_object *part, moiety_error *err)
{
    return stages_add(list, (text_stage){STAGE_PREFIX, .content = part_text(part, "prepend")}, err);
}

static moiety_status read_replace(void *list, const json_object *part, moiety_error *err)
{
    text_stage replace = {STAGE_REPLACE, .content = part_text(part, "content")};
    const moiety_status status = part_pattern(&replace.pattern, part, err);
    return status ? status : stages_add(list, replace, err);
}

static const part_type normalizers[] = {
    {"NFC", "", read_form},
    {"NFD", "", read_form},
    {"NFKC", "", read_form},
    {"NFKD", "", read_form},
    {"Lowercase", "", read_form},
    {"StripAccents", "", read_form},
    {"Strip", "strip_left:B strip_right:B", read_strip},
    {"Prepend", "prepend:S", read_prepend},
    {"Replace", "pattern:O content:S", read_replace},
    {0},
};

moiety_status stages_read_normalizer(stage_list *list, const json_object *part, moiety_error *err)
{
    return part_read(&(part_role){"normalizer", "normalizers", normalizers}, part, list, err);
}

/* ---- Pre-tokenisers ---- */

static moiety_status read_byte_level(void *list, const json_object *part, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    if (part_flag(part, "add_prefix_space", true))
        status = stages_add(
            list, (text_stage){STAGE_PREFIX, .content = {" ", 1}, .unless_there = true}, err);
    if (!status && part_flag(part, "use_regex", true))
        status = add_split(list, GPT2_WORDS, SPLIT_ISOLATED, false, err);
    return status ? status : stages_add(list, (text_stage){STAGE_SPELL}, err);
}

static moiety_status read_metaspace(void *list, const json_object *part, moiety_error *err)
{
    const text_span mark = part_text(part, "replacement");
    int scheme = PREPEND_NEVER;
    moiety_status status = part_prepend_scheme(&scheme, part, err);
    const text_stage replace = {STAGE_REPLACE, .content = mark},
                     prefix = {STAGE_PREFIX, .content = mark, .unless_there = true,
                               .first_only = scheme == PREPEND_FIRST},
                     split = {STAGE_SPLIT, .rule = SPLIT_WITH_NEXT};
    if (!status) status = add_with_pattern(list, replace, (text_span){" ", 1}, true, err);
    if (!status && scheme != PREPEND_NEVER) status = stages_add(list, prefix, err);
    if (!status && part_flag(part, "split", true))
        status = add_with_pattern(list, split, mark, true, err);
    return status;
}

static moiety_status read_split(void *list, const json_object *part, moiety_error *err)
{
    int rule;
    moiety_status status = part_choice(&rule, part, "behavior", split_rules, err);
    text_stage split = {STAGE_SPLIT, .rule = (split_rule)rule,
                        .invert = part_flag(part, "invert", false)};
    if (!status) status = part_pattern(&split.pattern, part, err);
    return status ? status : stages_add(list, split, err);
}

static moiety_status read_punctuation(void *list, const json_object *part, moiety_error *err)
{
    int rule;
    const moiety_status status = part_choice(&rule, part, "behavior", split_rules, err);
    return status ? status : add_split(list, punctuation, (split_rule)rule, false, err);
}

static moiety_status read_digits(void *list, const json_object *part, moiety_error *err)
{
    const bool each = part_flag(part, "individual_digits", false);
    return add_split(list, each ? DIGIT : DIGIT "+", SPLIT_ISOLATED, false, err);
}

static moiety_status read_whitespace(void *list, const json_object *part, moiety_error *err)
{
    const bool at_signs = strcmp(part_text(part, "type").bytes, "Whitespace") == 0;
    return add_split(list, at_signs ? WORDS_AND_SIGNS : "\\S+", SPLIT_REMOVED, true, err);
}

static moiety_status read_delimiter(void *list, const json_object *part, moiety_error *err)
{
    return add_with_pattern(list, (text_stage){STAGE_SPLIT, .rule = SPLIT_REMOVED},
                            part_text(part, "delimiter"), true, err);
}

static const part_type pre_tokenizers[] = {
    {"ByteLevel", BYTE_LEVEL_OPTIONS, read_byte_level},
    {"Metaspace", METASPACE_OPTIONS, read_metaspace},
    {"Split", "pattern:O behavior:S invert:b", read_split},
    {"Punctuation", "behavior:s", read_punctuation},
    {"Digits", "individual_digits:B", read_digits},
    {"Whitespace", "", read_whitespace},
    {"WhitespaceSplit", "", read_whitespace},
    {"CharDelimiterSplit", "delimiter:S", read_delimiter},
    {0},
};

moiety_status stages_read_pre_tokenizer(stage_list *list, const json_object *part,
                                        moiety_error *err)
{
    return part_read(&(part_role){"pre_tokenizer", "pretokenizers", pre_tokenizers}, part, list,
                     err);
}
