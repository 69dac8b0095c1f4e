/* Reading the vocabulary and the merges of a tokenizer.json. */
#include "tokenizer/bpe.h"

#include "formats/utf8.h"
#include "tokenizer/parts.h"

#include <stdio.h>

/* Old files name no type, and the library then takes one that has merges for BPE. */
static moiety_status check_model(const json_object *model, moiety_error *err)
{
    const char *type = part_text(model, "type").bytes;
    if (type ? strcmp(type, "BPE") != 0 : !json_object_object_get(model, "merges"))
        return REFUSE(err, "the type %.200s is not supported, only BPE" USE_NPY,
                      type ? type : "without merges");
    const moiety_status status = part_check_options(
        model,
        "vocab:O merges:A unk_token:s fuse_unk:b byte_fallback:b ignore_merges:b dropout:n "
        "continuing_subword_prefix:s end_of_word_suffix:s",
        err);
    if (status) return status;
    if (json_as_double(json_object_object_get(model, "dropout")) != 0)
        return REFUSE(err, "dropout is not supported" USE_NPY);
    if (part_text(model, "continuing_subword_prefix").size)
        return REFUSE(err, "continuing_subword_prefix is not supported" USE_NPY);
    if (part_text(model, "end_of_word_suffix").size)
        return REFUSE(err, "end_of_word_suffix is not supported" USE_NPY);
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
        for (const char *zero; (zero = strstr(at, JSON_KEY_NUL));
             at = zero + strlen(JSON_KEY_NUL)) {
            buffer_add(&text, at, (size_t)(zero - at));
            buffer_add(&text, "", 1);
        }
        buffer_add(&text, at, strlen(at));
        if (!json_object_is_type(id, json_type_int) || (uint64_t)json_as_int(id) >= MAX_IDS)
            status = REFUSE(err, "the id of \"%.200s\" is %s; use one from 0 to %d", key,
                            json_quote(id).text, MAX_IDS - 1);
        if (!status) status = buffer_status(&text, err);
        if (status) break;
        const int32_t number = (int32_t)json_as_int(id);
        m->shares_ids |= vocabulary_text(&m->tokens, number).bytes != NULL;
        if ((status = vocabulary_add(&m->tokens, text.bytes, text.size, number, err))) break;
    }
    buffer_free(&text);
    return status;
}

static moiety_status read_unknown(bpe_model *m, const json_object *model, moiety_error *err)
{
    const bool falls_back = part_flag(model, "byte_fallback", false);
    m->fallback_is_inert = true;
    for (unsigned byte = 0; byte < BYTE_IDS; byte++) {
        char name[8];
        snprintf(name, sizeof name, "<0x%02X>", byte);
        m->fallback[byte] = falls_back ? vocabulary_id(&m->tokens, name, strlen(name)) : NO_ID;
        m->fallback_is_inert &= m->fallback[byte] != NO_ID;
    }
    const text_span name = part_text(model, "unk_token");
    m->unknown = name.bytes ? vocabulary_id(&m->tokens, name.bytes, name.size) : NO_ID;
    if (!name.bytes || m->unknown != NO_ID || m->fallback_is_inert) return MOIETY_OK;

    /* The library fails only once it needs the token, which a byte-level model never does. */
    bool needed = !m->spells_bytes;
    for (int byte = 0; !needed && byte < BYTE_IDS; byte++) {
        char text[4];
        const size_t size = utf8_encode(byte_spelling((unsigned char)byte), text);
        needed = vocabulary_id(&m->tokens, text, size) == NO_ID;
    }
    return needed ? REFUSE(err, "unk_token \"%.200s\" is not in the vocab; add it", name.bytes)
                  : MOIETY_OK;
}

/* A merge is two strings, or one with a space between them. */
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
        ids[i] = vocabulary_id(&m->tokens, halves[i].bytes, halves[i].size);
        buffer_add(joined, halves[i].bytes, halves[i].size);
        if (halves[i].size == strlen("<0x00>") && memcmp(halves[i].bytes, "<0x", 3) == 0)
            m->fallback_is_inert = false;
    }
    const int32_t made =
        joined->failed ? NO_ID : vocabulary_id(&m->tokens, joined->bytes, joined->size);
    if (ids[0] == NO_ID || ids[1] == NO_ID || made == NO_ID) return false;
    *pair_map_put(&m->merges, ids[0], ids[1]) = (number_pair){rank, made};
    pair_map_put(&m->joints, utf8_before(halves[0].bytes + halves[0].size),
                 utf8_at(halves[1].bytes));
    return true;
}

static moiety_status read_merges(bpe_model *m, const json_object *merges, moiety_error *err)
{
    moiety_status status = pair_map_init(&m->merges, json_item_count(merges), err);
    if (!status) status = pair_map_init(&m->joints, json_item_count(merges), err);
    byte_buffer joined = {0};
    for (size_t rank = 0; !status && rank < json_item_count(merges); rank++) {
        const json_object *merge = json_item(merges, rank);
        const bool heading = json_object_is_type(merge, json_type_string) &&
                             !strncmp(json_as_string(merge), "#version", 8);
        if (heading || add_merge(m, merge, (int32_t)rank, &joined)) continue;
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
    m->fuse_unknown = part_flag(model, "fuse_unk", false);
    m->ignore_merges = part_flag(model, "ignore_merges", false);
    moiety_status status = check_model(model, err);
    if (!status) status = read_tokens(m, json_object_object_get(model, "vocab"), err);
    if (!status) status = read_unknown(m, model, err);
    if (!status) status = read_merges(m, json_object_object_get(model, "merges"), err);
    if (status) error_prefix(err, "model");
    return status;
}

void bpe_free(bpe_model *m)
{
    vocabulary_free(&m->tokens);
    pair_map_free(&m->merges);
    pair_map_free(&m->joints);
}
