/* Writing and recognising the tokenizer.json of `bytes`.
 *
 * transformers makes an eos_token an added token, which is found by its text. Under its byte-level
 * spelling, U+010A, the newline would also match that letter. So an added token is spelled as
 * itself in the vocabulary. It is not special, or else decoding would drop it. */
#include "formats/byte_tokenizer.h"

#include "formats/tokenizer.h"
#include "formats/utf8.h"

enum { ASCII_COUNT = 128 };

static short_text vocabulary_key(int byte, bool is_added)
{
    short_text key = {""};
    if (is_added && byte == 0) return (short_text){ZERO_IN_KEY};
    utf8_encode(is_added ? byte : byte_spelling((unsigned char)byte), key.text);
    return key;
}

static json_t *byte_level(void)
{
    return json_pack("{s:s, s:b, s:b, s:b}", "type", "ByteLevel", "add_prefix_space", 0,
                     "trim_offsets", 0, "use_regex", 0);
}

static json_t *added_token(char byte)
{
    return json_pack("{s:i, s:o, s:b, s:b, s:b, s:b, s:b}", "id", byte, "content",
                     json_stringn(&byte, 1), "single_word", 0, "lstrip", 0, "rstrip", 0,
                     "normalized", 0, "special", 0);
}

json_t *byte_tokenizer_new(unsigned char end)
{
    json_t *vocabulary = json_object(), *added = json_array();
    moiety_status status = MOIETY_OK;
    for (int byte = 0; byte < BYTE_IDS; byte++) {
        const bool is_added = byte == '\n' || byte == end;
        json_put(vocabulary, vocabulary_key(byte, is_added).text, json_integer(byte), &status,
                 NULL);
        if (is_added) json_append(added, added_token((char)byte), &status, NULL);
    }
    json_t *file = json_pack("{s:s, s:o, s:n, s:o, s:n, s:o, s:{s:s, s:o, s:[]}}", "version", "1.0",
                             "added_tokens", added, "normalizer", "pre_tokenizer", byte_level(),
                             "post_processor", "decoder", byte_level(), "model", "type", "BPE",
                             "vocab", vocabulary, "merges");
    if (!status) return file;
    json_decref(file);
    return NULL;
}

static bool adds_ids(const json_t *processor)
{
    const json_t *steps = json_object_get(processor, "processors");
    for (size_t i = 0; i < json_array_size(steps); i++) {
        if (adds_ids(json_array_get(steps, i))) return true;
    }
    return json_object_size(json_object_get(processor, "special_tokens")) > 0 ||
           json_object_get(processor, "cls");
}

static bool only_spells_bytes(const json_t *step)
{
    const char *type = json_string_value(json_object_get(step, "type"));
    return json_object_size(step) == 4 && type && strcmp(type, "ByteLevel") == 0 &&
           json_is_false(json_object_get(step, "add_prefix_space")) &&
           json_is_false(json_object_get(step, "trim_offsets")) &&
           json_is_false(json_object_get(step, "use_regex"));
}

/* False unless the added tokens are none, or the newline and other ASCII characters. */
static bool mark_added_bytes(bool is_added[BYTE_IDS], const json_t *tokens)
{
    for (size_t i = 0; i < json_array_size(tokens); i++) {
        const json_t *token = json_array_get(tokens, i),
                     *content = json_object_get(token, "content");
        if (json_string_length(content) != 1 || json_is_true(json_object_get(token, "lstrip")) ||
            json_is_true(json_object_get(token, "rstrip")) ||
            json_is_true(json_object_get(token, "single_word")))
            return false;
        is_added[(unsigned char)*json_string_value(content) % ASCII_COUNT] = true;
    }
    return is_added['\n'] || json_array_size(tokens) == 0;
}

/* Looks only at what decides the ids, since the library adds keys when it saves a file again. */
bool is_byte_tokenizer(const json_t *file)
{
    const json_t *model = json_object_get(file, "model"), *vocab = json_object_get(model, "vocab");
    bool is_added[BYTE_IDS] = {0};
    bool same = json_object_size(vocab) == BYTE_IDS &&
                mark_added_bytes(is_added, json_object_get(file, "added_tokens"));
    for (int byte = 0; same && byte < BYTE_IDS; byte++) {
        const json_t *id = json_object_get(vocab, vocabulary_key(byte, is_added[byte]).text);
        same = json_is_integer(id) && json_integer_value(id) == byte;
    }
    return same && only_spells_bytes(json_object_get(file, "pre_tokenizer")) &&
           json_array_size(json_object_get(model, "merges")) == 0 &&
           !json_is_object(json_object_get(file, "normalizer")) &&
           !adds_ids(json_object_get(file, "post_processor"));
}
