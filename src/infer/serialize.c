/* A model as one array of bytes, which is a safetensors file. docs/checkpoint-format.md has its
 * contents. */
#include "infer/model.h"

#include "base/float_mode.h"
#include "checkpoint/listing.h"
#include "checkpoint/reader.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DESCRIPTION "moiety/description"
#define TOKENIZER_PREFIX "moiety/tokenizer/"
#define CHECKSUM "moiety/checksum"
#define NAME "the serialized model"

static const char *const tokenizer_kinds[] = {
    [TOKENIZER_NONE] = "none", [TOKENIZER_BYTES] = "bytes", [TOKENIZER_OTHER] = "files"};

typedef struct {
    char text[sizeof(tensor_name) + LONGEST_TOKENIZER_NAME];
} long_name;

static long_name with_prefix(const char *prefix, const char *name)
{
    long_name out;
    snprintf(out.text, sizeof out.text, "%s%s", prefix, name);
    return out;
}

static long_name name_in(const param_table *c, state_part part, int64_t index)
{
    return with_prefix(names_of(part).prefix, param_saved_name(c, index).text);
}

/* NULL without memory. */
static char *describe(const moiety_model *m)
{
    const run_state state = model_state(m);
    json_object *all =
        JSON_OBJECT({"format_version", json_object_new_int64(CHECKPOINT_FORMAT)},
                    {"config", state_config(&state)},
                    {"tokenizer", json_object_new_string(tokenizer_kinds[m->tokenizer.kind])},
                    {"seq_len", json_object_new_int64(m->trained_length)});
    if (m->config.generation)
        json_object_object_add(all, "generation_config", json_copy(m->config.generation));
    if (m->record.settings) json_object_object_add(all, "trainer", record_to_json(&m->record));
    char *text = json_file_text(all);
    json_object_put(all);
    return text;
}

/* The model is gone through twice: without `at` to make the header, and then to fill the bytes. */
typedef struct {
    safetensors_header header;
    char *at;
    moiety_status status;
    moiety_error *err;
} packer;

/* Returns where the tensor's bytes go, or NULL the first time through. */
static void *place(packer *p, stored_tensor next)
{
    if (p->at) return (p->at += next.bytes) - next.bytes;
    if (!p->status) p->status = safetensors_add(&p->header, &next, p->err);
    return NULL;
}

static void pack_bytes(packer *p, const char *name, const void *bytes, size_t size)
{
    void *to = place(
        p, (stored_tensor){name, "U8", DTYPE_OTHER, {1, {(int64_t)size}}, .bytes = (int64_t)size});
    if (to) memcpy(to, bytes, size);
}

static void pack(packer *p, const moiety_model *m, const char *description)
{
    const param_table *c = &m->params;
    for (state_part part = 0; part < PART_COUNT; part++) {
        for (int64_t i = 0; m->parts[part].plan && i < c->count;
             i = range_end(params_saved_with(c, i))) {
            if (!flat_buffer_has(&m->parts[part], i)) continue;
            float *to = place(p, stored_as(name_in(c, part, i).text, DTYPE_F32, saved_shape(c, i)));
            if (to) flat_buffer_read_floats(&m->parts[part], i, (range){0, saved_size(c, i)}, to);
        }
    }
    for (int i = 0; i < m->tokenizer.file_count; i++) {
        const tokenizer_file *f = &m->tokenizer.files[i];
        pack_bytes(p, with_prefix(TOKENIZER_PREFIX, f->name).text, f->bytes, f->size);
    }
    pack_bytes(p, DESCRIPTION, description, strlen(description));
    pack_bytes(p, CHECKSUM, &(uint64_t){0}, sizeof(uint64_t));
}

moiety_status moiety_model_serialize(const moiety_model *m, void **bytes, size_t *size,
                                     moiety_error *err)
{
    *bytes = NULL;
    *size = 0;
    const fenv_t callers = float_mode_pin();
    char *description = describe(m), *header = NULL, *all = NULL;
    float_mode_restore(&callers);
    if (!description) return FAIL_MEMORY(err);
    packer p = {.err = err};
    pack(&p, m, description);
    size_t header_size = 0;
    if (!p.status) p.status = safetensors_encode(&p.header, &header, &header_size, err);
    const size_t total = header_size + (size_t)p.header.data_bytes;
    if (!p.status && !(all = realloc(header, total))) p.status = FAIL_MEMORY(err);
    if (all) {
        p.at = all + header_size;
        pack(&p, m, description);
        const uint64_t sum = file_sum_of(all, total - sizeof sum);
        memcpy(all + total - sizeof sum, &sum, sizeof sum);
        *bytes = all;
        *size = total;
    } else {
        free(header);
    }
    json_object_put(p.header.entries);
    free(description);
    return p.status;
}

static moiety_status refuse_lacking(const char *what, moiety_error *err)
{
    return REFUSE(err, NAME " has no sound %s; pass bytes from moiety_model_serialize", what);
}

static moiety_status unpack_tokenizer(tokenizer *t, const listing *l, const char *kind,
                                      moiety_error *err)
{
    while (t->kind < TOKENIZER_OTHER && strcmp(kind, tokenizer_kinds[t->kind]) != 0) t->kind++;
    moiety_status status = MOIETY_OK;
    for (int64_t i = 0; !status && i < l->count; i++) {
        const stored_tensor *file = &l->tensors[i].stored;
        if (strncmp(file->name, TOKENIZER_PREFIX, strlen(TOKENIZER_PREFIX)) != 0) continue;
        const char *name = file->name + strlen(TOKENIZER_PREFIX);
        status =
            is_tokenizer_file(name)
                ? tokenizer_put(t, name, l->open.memory + file->offset, (size_t)file->bytes, err)
                : REFUSE(err, "%.200s is not among a tokenizer's files; leave it out", name);
    }
    return status;
}

static moiety_status take_description(moiety_model *m, const listing *l, json_object *all,
                                      moiety_error *err)
{
    if (json_as_int(json_object_object_get(all, "format_version")) > CHECKPOINT_FORMAT)
        return REFUSE(err, NAME " is of a later format; upgrade moiety");
    json_object *config = json_object_object_get(all, "config"),
                *record = json_object_object_get(all, "trainer");
    const json_object *generation = json_object_object_get(all, "generation_config");
    const json_object *length = json_object_object_get(all, "seq_len");
    const char *kind = json_as_string(json_object_object_get(all, "tokenizer"));
    if (generation && !json_object_is_type(generation, json_type_object))
        return refuse_lacking(DESCRIPTION, err);
    if (!config || !kind || !json_object_is_type(length, json_type_int))
        return refuse_lacking(DESCRIPTION, err);
    m->trained_length = json_as_int(length);
    moiety_status status = config_add_copy(&m->config, config, generation, NAME, err);
    if (!status && record) status = record_from_json(&m->record, record, NAME, err);
    if (status == MOIETY_DAMAGED) error_append(err, "; pass bytes from moiety_model_serialize");
    m->tokenizer.context = tokenizer_context_of(config);
    return status ? status : unpack_tokenizer(&m->tokenizer, l, kind, err);
}

static moiety_status unpack_part(const moiety_model *m, const listing *l, state_part part,
                                 moiety_error *err)
{
    const param_table *c = &m->params;
    for (int64_t i = 0; i < c->count; i++) {
        if (!flat_buffer_has(&m->parts[part], i)) continue;
        const long_name name = name_in(c, part, i);
        const listed_tensor *t = listing_find(l, name.text);
        if (!t || t->stored.type != DTYPE_F32 || !shape_equal(t->stored.shape, saved_shape(c, i)))
            return refuse_lacking(name.text, err);
        const int64_t bytes = param_size(&c->entries[i]) * (int64_t)sizeof(float);
        const int64_t offset = t->stored.offset + (i - params_saved_with(c, i).begin) * bytes;
        m->dev->memory->upload(m->dev, flat_buffer_slice(&m->parts[part], i, WHOLE).data,
                               l->open.memory + offset, (size_t)bytes);
    }
    return MOIETY_OK;
}

static bool lists_part(const listing *l, state_part part)
{
    const char *prefix = names_of(part).prefix;
    for (int64_t i = 0; i < l->count; i++) {
        if (strncmp(l->tensors[i].stored.name, prefix, strlen(prefix)) == 0) return true;
    }
    return false;
}

/* Before memory is set aside for a model that the bytes cannot hold. */
static moiety_status check_holds_weights(const moiety_model *m, const listing *l, moiety_error *err)
{
    model_spec spec;
    const moiety_status status = config_describe(&m->config, &spec, NULL, err);
    if (status || count_parameters(&spec, false) * sizeof(float) <= (double)listing_bytes(l))
        return status;
    return refuse_lacking("weights", err);
}

static moiety_status unpack(moiety_model *m, const listing *l, moiety_error *err)
{
    const listed_tensor *description = listing_find(l, DESCRIPTION);
    if (!description) return refuse_lacking(DESCRIPTION, err);
    json_object *all;
    moiety_status status =
        json_parse_object(&all, l->open.memory + description->stored.offset,
                          (size_t)description->stored.bytes, NAME, LONG_JSON, err);
    if (!status) status = take_description(m, l, all, err);
    json_object_put(all);
    if (!status) status = check_holds_weights(m, l, err);

    bool has[PART_COUNT];
    for (state_part part = 0; part < PART_COUNT; part++) has[part] = lists_part(l, part);
    if (!status) status = model_describe(m, err);
    if (!status) status = model_allocate(m, has, err);
    for (state_part part = 0; !status && part < PART_COUNT; part++) {
        if (has[part]) status = unpack_part(m, l, part, err);
    }
    return status;
}

moiety_status moiety_model_deserialize(moiety_model **out, const void *bytes, size_t size,
                                       int threads, moiety_error *err)
{
    *out = NULL;
    uint64_t sum = 0;
    if (size > sizeof sum) memcpy(&sum, (const char *)bytes + size - sizeof sum, sizeof sum);
    if (size <= sizeof sum || sum != file_sum_of(bytes, size - sizeof sum))
        return DAMAGED(err,
                       "these %zu bytes do not match their checksum; pass all that "
                       "moiety_model_serialize gave, unchanged",
                       size);
    const fenv_t callers = float_mode_pin();
    listing l;
    moiety_status status = listing_from_memory(&l, NAME, bytes, size, err);
    if (!status) status = model_begin(out, NAME, threads, err);
    if (!status) status = unpack(*out, &l, err);
    listing_free(&l);
    float_mode_restore(&callers);
    return model_finish(out, status);
}
