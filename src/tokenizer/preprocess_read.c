/* Converts the normalizers and pre-tokenizers of a tokenizer.json to preprocessing steps. */
#include "tokenizer/preprocess.h"

#include "tokenizer/components.h"

#define GPT2_REGEX                                                                                 \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
#define WHITESPACE_REGEX "[\\w\\u200c\\u200d]+|[^\\w\\u200c\\u200d\\s]+"

/* The two explicit ranges are the numeric characters that Unicode 17 added. */
#define DIGIT_REGEX "[\\p{N}\\x{11de0}-\\x{11de9}\\x{16ff4}-\\x{16ff6}]"

/* This matches all ASCII symbols, and the punctuation characters of Unicode 8. */
static const char punctuation_regex[] =
    "[!-/:-@\\[-`{-~]|[\\x{166d}\\x{111c9}]|(?!["
    "\\x{61d}\\x{9fd}-\\x{a76}\\x{c77}-\\x{c84}\\x{1b4e}-\\x{1b4f}"
    "\\x{1b7d}-\\x{1b7f}\\x{2e43}-\\x{2e5d}\\x{10d6e}-\\x{10f89}\\x{113d4}-\\x{1145d}"
    "\\x{11660}-\\x{116b9}\\x{1183b}-\\x{11fff}\\x{12ff1}-\\x{12ff2}\\x{16d6d}-\\x{16fe2}"
    "\\x{1e5ff}-\\x{1e95f}"
    "])\\p{P}";

static const char *const split_behaviors[] = {"Isolated",       "Removed",    "MergedWithPrevious",
                                              "MergedWithNext", "Contiguous", NULL};

moiety_status preprocess_add_step(preprocess_list *list, preprocess_step step, moiety_error *err)
{
    if (list->count == MAX_TOKENIZER_STEPS) {
        pattern_free(step.pattern);
        return REFUSE(err, "more than %d steps are not supported" USE_NPY_HINT,
                      MAX_TOKENIZER_STEPS);
    }
    list->steps[list->count++] = step;
    return MOIETY_OK;
}

void preprocess_list_free(preprocess_list *list)
{
    while (list->count) pattern_free(list->steps[--list->count].pattern);
}

static moiety_status add_with_pattern(preprocess_list *list, preprocess_step step,
                                      text_span pattern, bool literal, moiety_error *err)
{
    const moiety_status status =
        pattern_compile(&step.pattern, pattern.bytes, pattern.size, literal, err);
    return status ? status : preprocess_add_step(list, step, err);
}

static moiety_status add_split(preprocess_list *list, const char *regex, split_behavior behavior,
                               bool invert, moiety_error *err)
{
    return add_with_pattern(
        list, (preprocess_step){PREPROCESS_SPLIT, .behavior = behavior, .invert = invert},
        (text_span){regex, strlen(regex)}, false, err);
}

/* ---- Normalizers ---- */

static moiety_status read_unicode_normalizer(void *list, const json_object *component,
                                             moiety_error *err)
{
    static const char *const types[] = {"NFC",       "NFD",          "NFKC", "NFKD",
                                        "Lowercase", "StripAccents", NULL};
    int normalizer;
    const moiety_status status = option_choice(&normalizer, component, "type", types, err);
    return status ? status
                  : preprocess_add_step(
                        list,
                        (preprocess_step){PREPROCESS_UNICODE,
                                          .normalizer = (unicode_normalizer)normalizer},
                        err);
}

static moiety_status read_strip(void *list, const json_object *component, moiety_error *err)
{
    const preprocess_step strip = {PREPROCESS_STRIP,
                                   .strip_left = option_flag(component, "strip_left", false),
                                   .strip_right = option_flag(component, "strip_right", false)};
    return preprocess_add_step(list, strip, err);
}

static moiety_status read_prepend(void *list, const json_object *component, moiety_error *err)
{
    return preprocess_add_step(
        list, (preprocess_step){PREPROCESS_PREPEND, .content = option_text(component, "prepend")},
        err);
}

static moiety_status read_replace(void *list, const json_object *component, moiety_error *err)
{
    preprocess_step replace = {PREPROCESS_REPLACE, .content = option_text(component, "content")};
    const moiety_status status = component_compile_pattern(&replace.pattern, component, err);
    return status ? status : preprocess_add_step(list, replace, err);
}

static const component_type normalizers[] = {
    {"NFC", "", read_unicode_normalizer},
    {"NFD", "", read_unicode_normalizer},
    {"NFKC", "", read_unicode_normalizer},
    {"NFKD", "", read_unicode_normalizer},
    {"Lowercase", "", read_unicode_normalizer},
    {"StripAccents", "", read_unicode_normalizer},
    {"Strip", "strip_left:B strip_right:B", read_strip},
    {"Prepend", "prepend:S", read_prepend},
    {"Replace", "pattern:O content:S", read_replace},
    {0},
};

moiety_status preprocess_read_normalizer(preprocess_list *list, const json_object *component,
                                         moiety_error *err)
{
    return component_read(&(component_role){"normalizer", "normalizers", normalizers}, component,
                          list, err);
}

/* ---- Pre-tokenizers ---- */

static moiety_status read_byte_level(void *list, const json_object *component, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    if (option_flag(component, "add_prefix_space", true))
        status = preprocess_add_step(
            list,
            (preprocess_step){PREPROCESS_PREPEND, .content = {" ", 1}, .skip_if_present = true},
            err);
    if (!status && option_flag(component, "use_regex", true))
        status = add_split(list, GPT2_REGEX, SPLIT_ISOLATED, false, err);
    return status ? status
                  : preprocess_add_step(list, (preprocess_step){PREPROCESS_BYTE_LEVEL}, err);
}

static moiety_status read_metaspace(void *list, const json_object *component, moiety_error *err)
{
    const text_span replacement = option_text(component, "replacement");
    int scheme = PREPEND_NEVER;
    moiety_status status = metaspace_prepend_scheme(&scheme, component, err);
    const preprocess_step replace = {PREPROCESS_REPLACE, .content = replacement},
                          prefix = {PREPROCESS_PREPEND, .content = replacement,
                                    .skip_if_present = true,
                                    .only_at_text_start = scheme == PREPEND_FIRST},
                          split = {PREPROCESS_SPLIT, .behavior = SPLIT_MERGED_WITH_NEXT};
    if (!status) status = add_with_pattern(list, replace, (text_span){" ", 1}, true, err);
    if (!status && scheme != PREPEND_NEVER) status = preprocess_add_step(list, prefix, err);
    if (!status && option_flag(component, "split", true))
        status = add_with_pattern(list, split, replacement, true, err);
    return status;
}

static moiety_status read_split(void *list, const json_object *component, moiety_error *err)
{
    int behavior;
    moiety_status status = option_choice(&behavior, component, "behavior", split_behaviors, err);
    preprocess_step split = {PREPROCESS_SPLIT, .behavior = (split_behavior)behavior,
                             .invert = option_flag(component, "invert", false)};
    if (!status) status = component_compile_pattern(&split.pattern, component, err);
    return status ? status : preprocess_add_step(list, split, err);
}

static moiety_status read_punctuation(void *list, const json_object *component, moiety_error *err)
{
    int behavior;
    const moiety_status status =
        option_choice(&behavior, component, "behavior", split_behaviors, err);
    return status ? status
                  : add_split(list, punctuation_regex, (split_behavior)behavior, false, err);
}

static moiety_status read_digits(void *list, const json_object *component, moiety_error *err)
{
    const bool individual_digits = option_flag(component, "individual_digits", false);
    return add_split(list, individual_digits ? DIGIT_REGEX : DIGIT_REGEX "+", SPLIT_ISOLATED, false,
                     err);
}

static moiety_status read_whitespace(void *list, const json_object *component, moiety_error *err)
{
    const bool splits_at_symbols = strcmp(option_text(component, "type").bytes, "Whitespace") == 0;
    return add_split(list, splits_at_symbols ? WHITESPACE_REGEX : "\\S+", SPLIT_REMOVED, true, err);
}

static moiety_status read_delimiter(void *list, const json_object *component, moiety_error *err)
{
    return add_with_pattern(list, (preprocess_step){PREPROCESS_SPLIT, .behavior = SPLIT_REMOVED},
                            option_text(component, "delimiter"), true, err);
}

static const component_type pre_tokenizers[] = {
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

moiety_status preprocess_read_pre_tokenizer(preprocess_list *list, const json_object *component,
                                            moiety_error *err)
{
    return component_read(&(component_role){"pre_tokenizer", "pretokenizers", pre_tokenizers},
                          component, list, err);
}
