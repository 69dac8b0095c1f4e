/* Reading a tokenizer.json: the order of its stages, its added tokens and its template. */
#include "tokenizer/codec.h"

#include "base/integer.h"
#include "tokenizer/parts.h"

#include <stdlib.h>

enum { LONGEST_ADDED = 1024, MAX_ADDED_BYTES = 4 << 20, MAX_TEMPLATE_IDS = 256 };

int32_t codec_id(const text_codec *c, text_span token)
{
    const int32_t id = vocabulary_id(&c->added, token.bytes, token.size);
    return id != NO_ID ? id : vocabulary_id(&c->model.tokens, token.bytes, token.size);
}

text_span codec_text(const text_codec *c, int64_t id)
{
    const text_span text = vocabulary_text(&c->shown, id);
    return text.bytes ? text : vocabulary_text(&c->model.tokens, id);
}

/* ---- Added tokens ---- */

typedef struct {
    text_codec *codec;
    stage_list normalizers; /* borrowed */
    workbench *bench;
    byte_buffer text;
} added_reader;

/* The library takes no notice of the ids in the file. A token has its id in the model's vocabulary,
 * or else the next after the count of those. */
static moiety_status number_added(text_codec *c, const json_object *list, moiety_error *err)
{
    int32_t next = (int32_t)c->model.tokens.count;
    moiety_status status = MOIETY_OK;
    for (size_t i = 0; !status && i < json_item_count(list); i++) {
        const json_object *token = json_item(list, i);
        const text_span content = part_text(token, "content");
        const int32_t known = codec_id(c, content), id = known == NO_ID ? next++ : known;
        status = vocabulary_add(&c->added, content.bytes, content.size, id, err);
        if (!status && part_flag(token, "special", false))
            status = vocabulary_add(&c->specials, content.bytes, content.size, id, err);
    }
    return status;
}

static moiety_status place_added(added_reader *r, const json_object *token, moiety_error *err)
{
    text_codec *c = r->codec;
    text_span text = part_text(token, "content");
    const added_token flags = {.id = codec_id(c, text),
                               .single_word = part_flag(token, "single_word", false),
                               .strips_left = part_flag(token, "lstrip", false),
                               .strips_right = part_flag(token, "rstrip", false),
                               .is_split =
                                   c->splits_specials && part_flag(token, "special", false)};
    if (vocabulary_text(&c->shown, flags.id).bytes) return MOIETY_OK;
    const bool normalised = part_flag(token, "normalized", false);
    if (normalised) {
        r->text.size = 0;
        stages_run(&r->normalizers, NULL, r->bench, whole_text(text.bytes, text.size), &r->text);
        const moiety_status status = workbench_status(r->bench, &r->text, err);
        if (status) return status;
        if (r->text.size == 0)
            return REFUSE(err, "the normalizer leaves nothing of \"%.200s\"" USE_NPY, text.bytes);
        text = (text_span){r->text.bytes, r->text.size};
    }
    if (text.size > LONGEST_ADDED || c->shown.texts.size + text.size > MAX_ADDED_BYTES)
        return REFUSE(err, "they pass the limit of %d bytes each and %d in all" USE_NPY,
                      LONGEST_ADDED, MAX_ADDED_BYTES);
    added_put(normalised ? &c->normalised : &c->raw, flags, text.bytes, text.size);
    return vocabulary_add(&c->shown, text.bytes, text.size, flags.id, err);
}

/* Of tokens with one id, the last counts. */
static moiety_status read_added(text_codec *c, int normalizer_count, moiety_error *err)
{
    const json_object *list = json_object_object_get(c->file, "added_tokens");
    added_reader r = {c, {.count = normalizer_count}, workbench_new()};
    memcpy(r.normalizers.stages, c->stages.stages + 1,
           (size_t)normalizer_count * sizeof(text_stage));
    moiety_status status = r.bench ? number_added(c, list, err) : FAIL_MEMORY(err);
    for (size_t i = json_item_count(list); !status && i > 0; i--)
        status = place_added(&r, json_item(list, i - 1), err);
    if (!status) status = added_index(&c->raw, err);
    if (!status) status = added_index(&c->normalised, err);
    if (status) error_prefix(err, "added_tokens");
    workbench_free(r.bench);
    buffer_free(&r.text);
    return status;
}

/* ---- Post-processors ---- */

static moiety_status add_template_id(text_codec *c, byte_buffer *ids, const json_object *id,
                                     moiety_error *err)
{
    if (!json_object_is_type(id, json_type_int) || (uint64_t)json_as_int(id) >= MAX_IDS)
        return REFUSE(err, "an id is %s; use one from 0 to %d", json_quote(id).text, MAX_IDS - 1);
    if (ids->size == MAX_TEMPLATE_IDS * sizeof(int32_t))
        return REFUSE(err, "it adds more than the limit of %d ids" USE_NPY, MAX_TEMPLATE_IDS);
    add_id(ids, (int32_t)json_as_int(id));
    c->id_count = max_i64(c->id_count, json_as_int(id) + 1);
    return buffer_status(ids, err);
}

static moiety_status refuse_second_template(const text_codec *c, moiety_error *err)
{
    if (c->leading.size + c->trailing.size == 0) return MOIETY_OK;
    return REFUSE(err, "it follows another that adds ids, which is not supported" USE_NPY);
}

static moiety_status read_pair_of_marks(void *into, const json_object *part, moiety_error *err)
{
    text_codec *c = into;
    const json_object *first = json_item(json_object_object_get(part, "cls"), 1),
                      *last = json_item(json_object_object_get(part, "sep"), 1);
    moiety_status status = refuse_second_template(c, err);
    if (!status) status = add_template_id(c, &c->leading, first, err);
    return status ? status : add_template_id(c, &c->trailing, last, err);
}

static moiety_status read_template(void *into, const json_object *part, moiety_error *err)
{
    text_codec *c = into;
    const json_object *single = json_object_object_get(part, "single");
    moiety_status status = refuse_second_template(c, err);
    int texts = 0;
    bool understood = true;
    for (size_t i = 0; !status && i < json_item_count(single); i++) {
        const json_object *item = json_item(single, i);
        const char *text = part_text(json_object_object_get(item, "Sequence"), "id").bytes,
                   *name = part_text(json_object_object_get(item, "SpecialToken"), "id").bytes;
        const json_object *ids = json_object_object_get(
            json_object_object_get(json_object_object_get(part, "special_tokens"),
                                   name ? name : ""),
            "ids");
        understood &= text ? strcmp(text, "A") == 0 : json_object_is_type(ids, json_type_array);
        texts += text != NULL;
        for (size_t k = 0; !status && k < json_item_count(ids); k++)
            status = add_template_id(c, texts ? &c->trailing : &c->leading, json_item(ids, k), err);
    }
    if (status || (understood && texts == 1)) return status;
    return REFUSE(err, "only one $A between its special tokens is supported" USE_NPY);
}

static const part_type post_processors[] = {
    {"ByteLevel", BYTE_LEVEL_OPTIONS, NULL},
    {"TemplateProcessing", "single:A pair:a special_tokens:O", read_template},
    {"RobertaProcessing", "cls:A sep:A trim_offsets:b add_prefix_space:b", read_pair_of_marks},
    {"BertProcessing", "cls:A sep:A", read_pair_of_marks},
    {0},
};

/* ---- The whole ---- */

static void drop_idle_stages(stage_list *list)
{
    int kept = 0;
    for (int i = 0; i < list->count; i++) {
        const text_stage s = list->stages[i];
        if (s.kind != STAGE_ADDED || s.added->tokens.size) list->stages[kept++] = s;
    }
    list->count = kept;
}

static moiety_status read_parts(text_codec *c, moiety_error *err)
{
    stage_list *list = &c->stages;
    const json_object *file = c->file;
    moiety_status status = part_check_options(
        file,
        "version:s truncation:o padding:o added_tokens:a normalizer:o pre_tokenizer:o model:O "
        "post_processor:o decoder:o",
        err);
    if (!status) status = stages_add(list, (text_stage){STAGE_ADDED, &c->raw}, err);
    if (!status)
        status = stages_read_normalizer(list, json_object_object_get(file, "normalizer"), err);
    const int normalizer_count = list->count - 1;
    if (!status) status = stages_add(list, (text_stage){STAGE_ADDED, &c->normalised}, err);
    if (!status)
        status =
            stages_read_pre_tokenizer(list, json_object_object_get(file, "pre_tokenizer"), err);
    if (status) return status;

    /* The model spells only the words that it does not remember. */
    c->model.spells_bytes = list->stages[list->count - 1].kind == STAGE_SPELL;
    list->count -= c->model.spells_bytes;
    status = bpe_read(&c->model, json_object_object_get(file, "model"), err);
    if (!status) status = read_added(c, normalizer_count, err);
    if (status) return status;
    drop_idle_stages(list);
    c->id_count = max_i64(vocabulary_end(&c->model.tokens), vocabulary_end(&c->added));
    return part_read(&(part_role){"post_processor", "processors", post_processors},
                     json_object_object_get(file, "post_processor"), c, err);
}

moiety_status codec_open(text_codec **out, json_object *file, bool splits_specials,
                         moiety_error *err)
{
    *out = NULL;
    text_codec *c = calloc(1, sizeof *c);
    if (!c) return FAIL_MEMORY(err);
    c->file = json_object_get(file);
    c->splits_specials = splits_specials;
    const moiety_status status = read_parts(c, err);
    if (status) {
        error_prefix(err, TOKENIZER_JSON);
        codec_free(c);
        return status;
    }
    json_remove(c->file, "model");
    *out = c;
    return MOIETY_OK;
}

void codec_free(text_codec *c)
{
    if (!c) return;
    json_object_put(c->file);
    stages_free(&c->stages);
    bpe_free(&c->model);
    added_free(&c->raw);
    added_free(&c->normalised);
    vocabulary_free(&c->added);
    vocabulary_free(&c->specials);
    vocabulary_free(&c->shown);
    buffer_free(&c->leading);
    buffer_free(&c->trailing);
    free(c);
}
