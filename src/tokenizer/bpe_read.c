/* Reads and checks the vocabulary and the merges of a tokenizer.json. */
#include "tokenizer/bpe.h"

#include "formats/utf8.h"
#include "tokenizer/components.h"

#include <stdio.h>

/* Old files have no `type`. The tokenizers library then treats a model with merges as BPE. */
static moiety_status check_model(const json_object *model, moiety_error *err)
{
    const char *type = option_text(model, "type").bytes;
    if (type ? strcmp(type, "BPE") != 0 : !json_object_object_get(model, "merges"))
        return REFUSE(err, "the type %.200s is not supported, only BPE" USE_NPY_HINT,
                      type ? type : "without merges");
    const moiety_status status = check_component_options(
        model,
        "vocab:O merges:A unk_token:s fuse_unk:b byte_fallback:b ignore_merges:b dropout:n "
        "continuing_subword_prefix:s end_of_word_suffix:s",
        err);
    if (status) return status;
    if (json_as_double(json_object_object_get(model, "dropout")) != 0)
        return REFUSE(err, "dropout is not supported" USE_NPY_HINT);
    if (option_text(model, "continuing_subword_prefix").size)
        return REFUSE(err, "continuing_subword_prefix is not supported" USE_NPY_HINT);
    if (option_text(model, "end_of_word_suffix").size)
        return REFUSE(err, "end_of_word_suffix is not supported" USE_NPY_HINT);
    return MOIETY_OK;
}

static moiety_status read_tokens(bpe_model *m, json_object *vocab, moiety_error *err)
{
    byte_buffer text = {0};
    moiety_status status = buffer_reserve(&text, 1) ? MOIETY_OK : FAIL_MEMORY(err);
    const char *key;
    json_object *id;
    JSON_FOREACH (vocab, key, id) {
        const char *at = key;
        text.size = 0;
        for (const char *nul; (nul = strstr(at, JSON_KEY_NUL)); at = nul + strlen(JSON_KEY_NUL)) {
            buffer_add(&text, at, (size_t)(nul - at));
            buffer_add(&text, "", 1);
        }
        buffer_add(&text, at, strlen(at));
        if (!json_object_is_type(id, json_type_int) || (uint64_t)json_as_int(id) >= MAX_TOKEN_IDS)
            status = REFUSE(err, "the id of \"%.200s\" is %s; use one from 0 to %d", key,
                            json_quote(id).text, MAX_TOKEN_IDS - 1);
        if (!status) status = buffer_status(&text, err);
        if (status) break;
        const int32_t number = (int32_t)json_as_int(id);
        m->has_duplicate_ids |= vocabulary_find_text(&m->tokens, number).bytes != NULL;
        if ((status = vocabulary_add(&m->tokens, text.bytes, text.size, number, err))) break;
    }
    buffer_free(&text);
    return status;
}

static moiety_status read_unk_and_byte_fallback(bpe_model *m, const json_object *model,
                                                moiety_error *err)
{
    const bool byte_fallback = option_flag(model, "byte_fallback", false);
    m->fallback_is_context_free = true;
    for (unsigned byte = 0; byte < BYTE_VOCAB_SIZE; byte++) {
        char name[8];
        snprintf(name, sizeof name, "<0x%02X>", byte);
        m->byte_fallback_ids[byte] =
            byte_fallback ? vocabulary_find_id(&m->tokens, name, strlen(name)) : NO_ID;
        m->fallback_is_context_free &= m->byte_fallback_ids[byte] != NO_ID;
    }
    const text_span name = option_text(model, "unk_token");
    m->unk_id = name.bytes ? vocabulary_find_id(&m->tokens, name.bytes, name.size) : NO_ID;
    if (!name.bytes || m->unk_id != NO_ID || m->fallback_is_context_free) return MOIETY_OK;

    /* The tokenizers library reports a missing unk_token only when it needs the token. A byte-level
     * model that has all 256 bytes never needs it. */
    bool needed = !m->is_byte_level;
    for (int byte = 0; !needed && byte < BYTE_VOCAB_SIZE; byte++) {
        char text[4];
        const size_t size = utf8_encode(byte_level_char((unsigned char)byte), text);
        needed = vocabulary_find_id(&m->tokens, text, size) == NO_ID;
    }
    return needed ? REFUSE(err, "unk_token \"%.200s\" is not in the vocab; add it", name.bytes)
                  : MOIETY_OK;
}

/* A merge is an array of two strings, or one string with a space between the two tokens. */
static bool split_merge(const json_object *merge, text_span halves[2])
{
    const text_span both = json_span(merge);
    const char *space = both.bytes ? memchr(both.bytes, ' ', both.size) : NULL;
    if (space) {
        halves[0] = (text_span){both.bytes, (size_t)(space - both.bytes)};
        halves[1] = (text_span){space + 1, both.size - halves[0].size - 1};
    } else {
        for (size_t i = 0; i < 2; i++) halves[i] = json_span(json_item(merge, i));
    }
    return halves[0].size && halves[1].size && (space || json_item_count(merge) == 2);
}

static bool add_merge(bpe_model *m, const json_object *merge, int32_t rank, byte_buffer *joined)
{
    text_span halves[2];
    if (!split_merge(merge, halves)) return false;
    int32_t ids[2];
    joined->size = 0;
    for (int i = 0; i < 2; i++) {
        ids[i] = vocabulary_find_id(&m->tokens, halves[i].bytes, halves[i].size);
        buffer_add(joined, halves[i].bytes, halves[i].size);
        if (halves[i].size == strlen("<0x00>") && memcmp(halves[i].bytes, "<0x", 3) == 0)
            m->fallback_is_context_free = false;
    }
    const int32_t merged_id =
        joined->failed ? NO_ID : vocabulary_find_id(&m->tokens, joined->bytes, joined->size);
    if (ids[0] == NO_ID || ids[1] == NO_ID || merged_id == NO_ID) return false;
    *pair_map_put(&m->merges, ids[0], ids[1]) = (int_pair){rank, merged_id};
    pair_map_put(&m->merge_junctions, utf8_before(halves[0].bytes + halves[0].size),
                 utf8_at(halves[1].bytes));
    return true;
}

static moiety_status read_merges(bpe_model *m, const json_object *merges, moiety_error *err)
{
    moiety_status status = pair_map_init(&m->merges, json_item_count(merges), err);
    if (!status) status = pair_map_init(&m->merge_junctions, json_item_count(merges), err);
    byte_buffer joined = {0};
    for (size_t rank = 0; !status && rank < json_item_count(merges); rank++) {
        const json_object *merge = json_item(merges, rank);
        const bool is_header = json_object_is_type(merge, json_type_string) &&
                               !strncmp(json_as_string(merge), "#version", 8);
        if (is_header || add_merge(m, merge, (int32_t)rank, &joined)) continue;
        status = joined.failed ? FAIL_MEMORY(err)
                               : REFUSE(err,
                                        "the merge %s does not join two tokens of the vocab into a "
                                        "third; save the file again with the tokenizers library",
                                        json_quote(merge).text);
    }
    buffer_free(&joined);
    return status;
}

moiety_status bpe_read(bpe_model *m, const json_object *model, moiety_error *err)
{
    m->fuse_unk = option_flag(model, "fuse_unk", false);
    m->ignore_merges = option_flag(model, "ignore_merges", false);
    moiety_status status = check_model(model, err);
    if (!status) status = read_tokens(m, json_object_object_get(model, "vocab"), err);
    if (!status) status = read_unk_and_byte_fallback(m, model, err);
    if (!status) status = read_merges(m, json_object_object_get(model, "merges"), err);
    if (status) error_prefix(err, "model");
    return status;
}

void bpe_free(bpe_model *m)
{
    vocabulary_free(&m->tokens);
    pair_map_free(&m->merges);
    pair_map_free(&m->merge_junctions);
}
