/* Builds and recognizes the tokenizer.json of the `bytes` tokenizer.
 *
 * transformers turns the eos_token into an added token, and added tokens are matched in the raw
 * text. If the newline were stored as its byte-level character, U+010A, that letter would also get
 * the newline's id. The vocabulary therefore stores an added byte as itself. The added tokens are
 * not special, because decoding would then drop them. */
#include "formats/byte_tokenizer.h"

#include "formats/tokenizer.h"
#include "formats/utf8.h"

enum { ASCII_COUNT = 128 };

static short_text vocabulary_key(int byte, bool is_added)
{
    short_text key = {""};
    if (is_added && byte == 0) return (short_text){JSON_KEY_NUL};
    utf8_encode(is_added ? byte : byte_level_char((unsigned char)byte), key.text);
    return key;
}

static json_object *byte_level(void)
{
    return JSON_OBJECT({"type", json_object_new_string("ByteLevel")},
                       {"add_prefix_space", json_object_new_boolean(false)},
                       {"trim_offsets", json_object_new_boolean(false)},
                       {"use_regex", json_object_new_boolean(false)});
}

static json_object *added_token(char byte)
{
    return JSON_OBJECT(
        {"id", json_object_new_int64(byte)}, {"content", json_object_new_string_len(&byte, 1)},
        {"single_word", json_object_new_boolean(false)}, {"lstrip", json_object_new_boolean(false)},
        {"rstrip", json_object_new_boolean(false)}, {"normalized", json_object_new_boolean(false)},
        {"special", json_object_new_boolean(false)});
}

json_object *byte_tokenizer_new(unsigned char eos)
{
    json_object *vocabulary = json_object_new_object(), *added = json_object_new_array();
    for (int byte = 0; byte < BYTE_VOCAB_SIZE; byte++) {
        const bool is_added = byte == '\n' || byte == eos;
        json_object_object_add(vocabulary, vocabulary_key(byte, is_added).text,
                               json_object_new_int64(byte));
        if (is_added) json_object_array_add(added, added_token((char)byte));
    }
    json_object *file = JSON_OBJECT(
        {"version", json_object_new_string("1.0")}, {"added_tokens", added}, {"normalizer", NULL},
        {"pre_tokenizer", byte_level()}, {"post_processor", NULL}, {"decoder", byte_level()},
        {"model", JSON_OBJECT({"type", json_object_new_string("BPE")}, {"vocab", vocabulary},
                              {"merges", json_object_new_array()})});
    return file;
}

static bool adds_ids(const json_object *processor)
{
    const json_object *steps = json_object_object_get(processor, "processors");
    for (size_t i = 0; i < json_item_count(steps); i++) {
        if (adds_ids(json_item(steps, i))) return true;
    }
    return json_key_count(json_object_object_get(processor, "special_tokens")) > 0 ||
           json_has(processor, "cls");
}

static bool is_plain_byte_level(const json_object *step)
{
    const char *type = json_as_string(json_object_object_get(step, "type"));
    return json_key_count(step) == 4 && type && strcmp(type, "ByteLevel") == 0 &&
           json_is_false(json_object_object_get(step, "add_prefix_space")) &&
           json_is_false(json_object_object_get(step, "trim_offsets")) &&
           json_is_false(json_object_object_get(step, "use_regex"));
}

/* Sets `is_added` for each added token. Returns true if there are no added tokens, or if they are
 * plain ASCII characters that include the newline. */
static bool mark_added_bytes(bool is_added[BYTE_VOCAB_SIZE], const json_object *tokens)
{
    for (size_t i = 0; i < json_item_count(tokens); i++) {
        const json_object *token = json_item(tokens, i),
                          *content = json_object_object_get(token, "content");
        if (json_span(content).size != 1 || json_is_true(json_object_object_get(token, "lstrip")) ||
            json_is_true(json_object_object_get(token, "rstrip")) ||
            json_is_true(json_object_object_get(token, "single_word")))
            return false;
        is_added[(unsigned char)*json_as_string(content) % ASCII_COUNT] = true;
    }
    return is_added['\n'] || json_item_count(tokens) == 0;
}

/* Only the keys that decide the ids are compared, because the tokenizers library adds other keys
 * when it saves the file again. */
bool is_byte_tokenizer(const json_object *file)
{
    const json_object *model = json_object_object_get(file, "model"),
                      *vocab = json_object_object_get(model, "vocab");
    bool is_added[BYTE_VOCAB_SIZE] = {0};
    bool matches = json_key_count(vocab) == BYTE_VOCAB_SIZE &&
                   mark_added_bytes(is_added, json_object_object_get(file, "added_tokens"));
    for (int byte = 0; matches && byte < BYTE_VOCAB_SIZE; byte++) {
        const json_object *id =
            json_object_object_get(vocab, vocabulary_key(byte, is_added[byte]).text);
        matches = json_object_is_type(id, json_type_int) && json_as_int(id) == byte;
    }
    return matches && is_plain_byte_level(json_object_object_get(file, "pre_tokenizer")) &&
           json_item_count(json_object_object_get(model, "merges")) == 0 &&
           !json_object_is_type(json_object_object_get(file, "normalizer"), json_type_object) &&
           !adds_ids(json_object_object_get(file, "post_processor"));
}
