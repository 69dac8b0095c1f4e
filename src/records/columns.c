/* Finds which of a record's keys are our columns, and which form they make up. */
#include "records/columns.h"

#include "base/checksum.h"
#include "base/integer.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

#define HAS(name) COLUMN_BIT(COLUMN_##name)
#define CHAT_EXTRAS (HAS(SYSTEM) | HAS(TOOLS) | HAS(DOCUMENTS) | HAS(CHAT_TEMPLATE_KWARGS))
#define TARGET_MASKS (HAS(LABELS) | HAS(COMPLETION_MASK) | HAS(ASSISTANT_MASKS))

typedef enum { STRINGS, LISTS, STRINGS_OR_LISTS } value_types;

typedef struct {
    record_form form;
    column first, second; /* the required columns, which may be the same one */
    value_types types;    /* of the required columns */
    column_set optional;
} form_rule;

/* If a record fits several rules equally well, the first one wins. FORM_NONE ends a list. */
static const form_rule training_rules[] = {
    {FORM_COMPLETION, COLUMN_PROMPT, COLUMN_COMPLETION, STRINGS},
    {FORM_TEXT, COLUMN_TEXT, COLUMN_TEXT, STRINGS},
    {FORM_LABELLED_IDS, COLUMN_INPUT_IDS, COLUMN_INPUT_IDS, LISTS,
     TARGET_MASKS | HAS(ATTENTION_MASK)},
    {FORM_CONVERSATION, COLUMN_PROMPT, COLUMN_COMPLETION, STRINGS_OR_LISTS, CHAT_EXTRAS},
    {FORM_CONVERSATION, COLUMN_MESSAGES, COLUMN_MESSAGES, STRINGS_OR_LISTS, CHAT_EXTRAS},
    {FORM_CONVERSATION, COLUMN_CONVERSATIONS, COLUMN_CONVERSATIONS, STRINGS_OR_LISTS, CHAT_EXTRAS},
    {FORM_INSTRUCTION, COLUMN_INSTRUCTION, COLUMN_OUTPUT, STRINGS,
     CHAT_EXTRAS | HAS(INPUT) | HAS(HISTORY)},
    {FORM_IDS, COLUMN_INPUT_IDS, COLUMN_INPUT_IDS, LISTS, HAS(ATTENTION_MASK)},
    {FORM_NONE},
};

/* A record of a training file keeps its form. Many datasets repeat the first of their `messages` as
 * `prompt`, so a prompt without a completion comes last. */
static const form_rule prompt_rules[] = {
    {FORM_COMPLETION, COLUMN_PROMPT, COLUMN_COMPLETION, STRINGS},
    {FORM_CONVERSATION, COLUMN_PROMPT, COLUMN_COMPLETION, STRINGS_OR_LISTS, CHAT_EXTRAS},
    {FORM_CONVERSATION, COLUMN_MESSAGES, COLUMN_MESSAGES, STRINGS_OR_LISTS, CHAT_EXTRAS},
    {FORM_CONVERSATION, COLUMN_CONVERSATIONS, COLUMN_CONVERSATIONS, STRINGS_OR_LISTS, CHAT_EXTRAS},
    {FORM_INSTRUCTION, COLUMN_INSTRUCTION, COLUMN_INSTRUCTION, STRINGS,
     CHAT_EXTRAS | HAS(INPUT) | HAS(HISTORY) | HAS(OUTPUT)},
    {FORM_COMPLETION, COLUMN_PROMPT, COLUMN_PROMPT, STRINGS, HAS(COMPLETION)},
    {FORM_CONVERSATION, COLUMN_PROMPT, COLUMN_PROMPT, LISTS, CHAT_EXTRAS | HAS(COMPLETION)},
    {FORM_NONE},
};

const char *form_description(record_form form)
{
    static const char *const descriptions[FORM_COUNT] = {
        [FORM_NONE] = "no record",
        [FORM_TEXT] = "\"text\"",
        [FORM_IDS] = "\"input_ids\" alone",
        [FORM_COMPLETION] = "\"prompt\" and \"completion\"",
        [FORM_CONVERSATION] = "messages",
        [FORM_INSTRUCTION] = "\"instruction\" and \"output\"",
        [FORM_LABELLED_IDS] = "\"input_ids\" with labels"};
    return descriptions[form];
}

/* How well a key matches a column. A loose match ignores case and surrounding spaces. */
typedef enum { NO_MATCH, LOOSE, EXACT, MAPPED_LOOSE, MAPPED_EXACT } match;

/* `names` has one name on each line. */
static match match_name(const char *key, const char *names)
{
    const char *trimmed = key + strspn(key, " ");
    match best = NO_MATCH;
    for (size_t length; *names; names += length + (names[length] == '\n')) {
        length = strcspn(names, "\n");
        if (strncmp(key, names, length) == 0 && !key[length]) return EXACT;
        if (strncasecmp(trimmed, names, length) == 0 &&
            !trimmed[length + strspn(trimmed + length, " ")])
            best = LOOSE;
    }
    return best;
}

/* Fills in every column of the record, whatever form it belongs to. */
static void match_keys(record_columns *all, match matches[COLUMN_COUNT], const json_object *record,
                       const column_map *map)
{
    const char *key;
    const json_object *value;
    JSON_FOREACH (record, key, value) {
        const int initial = tolower((unsigned char)key[strspn(key, " ")]);
        for (column c = 0; c < COLUMN_COUNT; c++) {
            match found = map->names[c] ? match_name(key, map->names[c]) : NO_MATCH;
            if (found)
                found += EXACT;
            else if (initial == column_names[c][0])
                found = match_name(key, column_names[c]);
            if (found <= matches[c]) continue;
            matches[c] = found;
            all->keys[c] = key;
            all->values[c] = value;
        }
    }
}

static bool has_type(const json_object *value, value_types types)
{
    return (types != LISTS && json_object_is_type(value, json_type_string)) ||
           (types != STRINGS && json_object_is_type(value, json_type_array));
}

static bool fits(const form_rule *rule, const record_columns *all)
{
    const bool has_mask = all->values[COLUMN_LABELS] || all->values[COLUMN_COMPLETION_MASK] ||
                          all->values[COLUMN_ASSISTANT_MASKS];
    return (has_mask || rule->form != FORM_LABELLED_IDS) &&
           has_type(all->values[rule->first], rule->types) &&
           has_type(all->values[rule->second], rule->types);
}

/* A form that the user has mapped comes first, and then one whose names are spelled exactly. */
static match priority(const form_rule *rule, const match matches[COLUMN_COUNT])
{
    const match first = matches[rule->first], second = matches[rule->second];
    if (first > EXACT || second > EXACT) return MAPPED_EXACT;
    return first < second ? first : second;
}

/* ---- Explaining a record that has no form ---- */

static bool is_among(const char *key, const char *const *words)
{
    while (*words && !match_name(key, *words)) words++;
    return *words;
}

/* Returns a key whose name is among `words`, or else the key of the longest value of that type. */
static const char *likely_key(const json_object *record, const char *const *words, json_type type,
                              const char *taken)
{
    static const char *const labels[] = {"id",  "idx",    "index",    "uuid",
                                         "url", "source", "category", NULL};
    const char *key, *longest = NULL;
    const json_object *value;
    size_t most = 0;
    JSON_FOREACH (record, key, value) {
        if (key == taken || is_among(key, labels) || (value && !json_object_is_type(value, type)))
            continue;
        if (is_among(key, words)) return key;
        const size_t size = 1 + json_span(value).size + json_item_count(value);
        if (size > most) longest = key;
        most = size > most ? size : most;
    }
    return longest;
}

static void append_pair(column c, const char *key, moiety_error *err)
{
    const bool is_word =
        isalpha((unsigned char)*key) && !key[strspn(key, "abcdefghijklmnopqrstuvwxyz0123456789_"
                                                         "ABCDEFGHIJKLMNOPQRSTUVWXYZ")];
    error_append(err, is_word ? "%s: %.80s" : "%s: \"%.80s\"", column_names[c], key);
}

static bool comes_before(const json_object *record, const char *a, const char *b)
{
    const char *key;
    const json_object *value;
    JSON_FOREACH (record, key, value) {
        if (key == a || key == b) return key == a;
    }
    return false;
}

static const char *const chats[] = {"chat", "dialog", "dialogue", "conversation", NULL};
static const char *const prompts[] = {"prompt",  "instruction", "question", "query",
                                      "problem", "input",       "q",        NULL};

/* Returns the key of a list that looks like messages, or NULL. */
static const char *likely_messages(const json_object *record)
{
    const char *list = likely_key(record, chats, json_type_array, NULL);
    const json_object *item = json_item(list ? json_object_object_get(record, list) : NULL, 0);
    return list && (is_among(list, chats) || json_key_count(item)) ? list : NULL;
}

/* Returns whether it has suggested a prompt that is a string. */
static bool append_likely_prompt(const json_object *record, moiety_error *err)
{
    const char *list = likely_messages(record);
    const char *prompt = likely_key(record, prompts, json_type_string, NULL);
    append_pair(list ? COLUMN_MESSAGES : COLUMN_PROMPT,
                list     ? list
                : prompt ? prompt
                         : "COLUMN",
                err);
    return !list;
}

/* Returns whether it has suggested a prompt and a completion. */
static bool append_likely_pairs(const json_object *record, moiety_error *err)
{
    static const char *const texts[] = {"content", "body", "document", "story", "code", NULL};
    static const char *const answers[] = {"completion", "output", "answer", "response",
                                          "solution",   "target", "a",      NULL};
    const char *list = likely_messages(record);
    const char *text = likely_key(record, texts, json_type_string, NULL);
    const char *answer = likely_key(record, answers, json_type_string, NULL);
    const char *prompt = likely_key(record, prompts, json_type_string, answer);
    if (list) {
        append_pair(COLUMN_MESSAGES, list, err);
    } else if (!prompt || (is_among(text, texts) && !is_among(answer, answers))) {
        append_pair(COLUMN_TEXT, text ? text : "COLUMN", err);
    } else if (match_name(prompt, "instruction")) {
        if (json_has(record, "context")) error_append(err, "input: context, ");
        append_pair(COLUMN_OUTPUT, answer, err);
    } else {
        const bool swaps = !is_among(answer, answers) && !is_among(prompt, prompts) &&
                           comes_before(record, answer, prompt);
        append_pair(COLUMN_PROMPT, swaps ? answer : prompt, err);
        error_append(err, ", ");
        append_pair(COLUMN_COMPLETION, swaps ? prompt : answer, err);
        return true;
    }
    return false;
}

static moiety_status refuse_type(const form_rule *rule, const record_columns *all,
                                 moiety_error *err)
{
    const column c = has_type(all->values[rule->first], rule->types) ? rule->second : rule->first;
    if (json_has(all->values[c], "0"))
        return REFUSE(err,
                      "\"%.80s\" holds a whole column; save a DataFrame with orient=\"records\"",
                      all->keys[c]);
    return REFUSE(err, "\"%.80s\" is %s, which is not a %s; fix or remove that record",
                  all->keys[c], json_quote(all->values[c]).text,
                  rule->types == STRINGS ? "string" : "list");
}

static moiety_status refuse_keys(const json_object *record, bool is_prompt, const char *map_option,
                                 moiety_error *err)
{
    enum { SHOWN_KEYS = 24 };
    if ((json_has(record, "role") && json_has(record, "content")) ||
        (json_has(record, "from") && json_has(record, "value")))
        return REFUSE(err, "this is one message, but a record is a whole conversation; write each "
                           "as {\"messages\": [...]}");
    error_set(err, "the record has %s", json_key_count(record) ? "the columns " : "no columns");
    int count = 0;
    const char *key;
    const json_object *value;
    JSON_FOREACH (record, key, value) {
        if (count++ < SHOWN_KEYS) error_append(err, "%s\"%.40s\"", count > 1 ? ", " : "", key);
    }
    error_append(err, is_prompt ? ", but needs \"prompt\", \"messages\" or \"instruction\""
                                : ", but needs \"text\", \"prompt\" and \"completion\", "
                                  "\"messages\", or another form in docs/data.md");
    if (count == 0) return MOIETY_BAD_INPUT;
    const char *quote = *map_option == '-' ? "'" : "";
    error_append(err, "; say which column is which, as with `%s%s{", map_option, quote);
    const bool is_plain = (is_prompt ? append_likely_prompt : append_likely_pairs)(record, err);
    error_append(err, "}%s`", quote);
    if (is_plain)
        error_append(err, "; to put %s instead",
                     is_prompt ? "it in the chat template, map `instruction`"
                               : "the two in the chat template, map `instruction` and `output`");
    return MOIETY_BAD_INPUT;
}

/* ---- Choosing the form ---- */

static void keep_columns(record_columns *r, const record_columns *all, const form_rule *rule,
                         const match matches[COLUMN_COUNT])
{
    const column_set used = COLUMN_BIT(rule->first) | COLUMN_BIT(rule->second) | rule->optional;
    *r = (record_columns){.form = rule->form};
    for (column c = 0; c < COLUMN_COUNT; c++) {
        /* With {instruction: input}, the key `input` does not also stand for its namesake. */
        const bool is_taken =
            (rule->optional & COLUMN_BIT(c)) && matches[c] <= EXACT &&
            (all->keys[c] == all->keys[rule->first] || all->keys[c] == all->keys[rule->second]);
        if (!(used & COLUMN_BIT(c)) || is_taken) continue;
        r->values[c] = all->values[c];
        r->keys[c] = all->keys[c];
        if (matches[c] > EXACT) r->mapped |= COLUMN_BIT(c);
    }
    if (r->mapped) return;
    for (const form_rule *other = rule + 1; other->form && !r->passed_over; other++) {
        if (other->first != rule->first && other->first != COLUMN_TEXT && fits(other, all))
            r->passed_over = other->first;
    }
}

static moiety_status find_form(record_columns *r, const json_object *record, bool is_prompt,
                               const column_map *map, const char *map_option, moiety_error *err)
{
    record_columns all = {0};
    match matches[COLUMN_COUNT] = {0};
    match_keys(&all, matches, record, map);
    const form_rule *best = NULL, *mistyped = NULL;
    for (const form_rule *rule = is_prompt ? prompt_rules : training_rules; rule->form; rule++) {
        if (!matches[rule->first] || !matches[rule->second]) continue;
        const form_rule **slot = fits(rule, &all) ? &best : &mistyped;
        if (!*slot || priority(rule, matches) > priority(*slot, matches)) *slot = rule;
    }
    const bool maps_another =
        best && mistyped && priority(mistyped, matches) > EXACT && priority(best, matches) <= EXACT;
    if (mistyped && (!best || maps_another)) return refuse_type(mistyped, &all, err);
    if (!best) return refuse_keys(record, is_prompt, map_option, err);
    keep_columns(r, &all, best, matches);
    r->is_prompt = is_prompt;
    return MOIETY_OK;
}

moiety_status columns_find(record_columns *r, const json_object *record, const column_map *map,
                           const char *map_option, moiety_error *err)
{
    return find_form(r, record, false, map, map_option, err);
}

moiety_status columns_find_prompt(record_columns *r, const json_object *record,
                                  const column_map *map, const char *map_option, moiety_error *err)
{
    return find_form(r, record, true, map, map_option, err);
}

/* ---- Hashing the content ---- */

/* Parquet gives every object of a column the same keys, in one order, and null where a key was
 * absent. So neither the order of keys nor a null value counts. */
static uint64_t hash_value(const json_object *value, uint64_t seed)
{
    if (!value) return 0;
    const text_span text = json_span(value);
    if (text.bytes) return checksum_of(text.bytes, text.size, seed);
    const double number = json_as_double(value) + json_is_true(value);
    uint64_t hash = checksum_of(&number, sizeof number, seed);
    for (size_t i = 0; i < json_item_count(value); i++)
        hash += hash_value(json_item(value, i), hash);
    const char *key;
    const json_object *member;
    JSON_FOREACH (value, key, member)
        hash += hash_value(member, checksum_of(key, strlen(key), seed));
    return hash;
}

double columns_draw(const record_columns *r)
{
    uint64_t hash = 0;
    for (column c = 0; c < COLUMN_COUNT; c++) {
        /* An empty cell of a CSV file stands for an absent value. */
        if (json_span(r->values[c]).size || json_item_count(r->values[c]))
            hash +=
                hash_value(r->values[c], checksum_of(column_names[c], strlen(column_names[c]), 0));
    }
    return (double)(checksum_of(&hash, sizeof hash, 0) >> 11) * 0x1p-53;
}
