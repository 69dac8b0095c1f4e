/* Making a model, and loading one from a folder. */
#include "infer/model.h"

#include "base/float_mode.h"
#include "checkpoint/model_folder.h"
#include "checkpoint/reader.h"
#include "tokenizer/saving.h"

#include <stdio.h>
#include <stdlib.h>

moiety_status model_begin(moiety_model **m, const char *name, int threads, moiety_error *err)
{
    *m = calloc(1, sizeof **m);
    if (!*m) return FAIL_MEMORY(err);
    snprintf((*m)->name.text, sizeof(file_path), "%s", name);
    (*m)->threads = threads;
    return cpu_open(&(*m)->dev, threads, NULL, err);
}

static moiety_status check_fit(const moiety_model *m, const bool has[PART_COUNT], double floats,
                               moiety_error *err)
{
    double bytes = 0;
    for (state_part part = 0; part < PART_COUNT; part++)
        bytes += has[part] ? floats * sizeof(float) : 0;
    const double available = m->dev->memory->available(m->dev);
    if (bytes > available)
        return REFUSE(err,
                      "%s is too big for memory: it takes %s in fp32, and %s is available; "
                      "free some, or use a larger machine",
                      m->name.text, text_bytes(bytes).text, text_bytes(available).text);
    return MOIETY_OK;
}

moiety_status model_allocate(moiety_model *m, const bool has[PART_COUNT], moiety_error *err)
{
    model_spec spec;
    moiety_status status = config_describe(&m->config, &spec, NULL, err);
    if (status) return status;
    if ((status = check_fit(m, has, count_parameters(&spec, false), err))) return status;
    text_list freeze = {0};
    status = record_freeze(&m->record, &freeze, err);
    if (!status) status = local_model_init(&m->net, &spec, &freeze, SINGLE_RANK_MESH, err);
    text_list_clear(&freeze);
    /* Again with the padding, which is most of a model of tiny tensors. */
    if (!status) status = check_fit(m, has, (double)m->net.shard_plan.size[WHOLE], err);
    for (state_part part = 0; !status && part < PART_COUNT; part++) {
        if (has[part])
            status = flat_buffer_allocate(&m->parts[part], m->dev, &m->net.shard_plan, WHOLE,
                                          !part_is_model(part), err);
    }
    if (!status) local_model_bind(&m->net, &m->parts[PART_WEIGHTS]);
    return status;
}

moiety_status model_finish(moiety_model **m, moiety_status status)
{
    if (!status && *m)
        tokenizer_require(&(*m)->tokenizer, (*m)->net.param_table.spec.vocab,
                          "--tokenizer (in C, moiety_model_set_tokenizer)");
    if (!status) return MOIETY_OK;
    moiety_model_free(*m);
    *m = NULL;
    return status;
}

run_state model_state(const moiety_model *m)
{
    run_state state = {&m->config, &m->tokenizer, .record = m->record};
    for (state_part part = 0; part < PART_COUNT; part++)
        state.parts[part] = m->parts[part].shard_plan ? &m->parts[part] : NULL;
    return state;
}

static moiety_status read_folder(moiety_model *m, moiety_error *err)
{
    const char *folder = m->name.text;
    model_origin origin;
    /* Weights outlive a record that cannot be read. */
    if (origin_find(&origin, folder, NULL) == MOIETY_NO_MEMORY) return FAIL_MEMORY(err);
    m->trained_length = json_as_int(json_object_object_get(origin.record.settings, "data.seq_len"));
    tensor_reader reader = {0};
    moiety_status status = config_add_folder(&m->config, folder, err);
    if (!status) status = model_allocate(m, (bool[PART_COUNT]){[PART_WEIGHTS] = true}, err);
    if (!status) status = tokenizer_read(&m->tokenizer, folder, err);
    if (!status) status = reader_open(&reader, folder, PART_WEIGHTS, &m->net.param_table, err);
    if (!status) status = origin_verify(&origin, (verification){0}, err);
    if (!status) status = reader_load(&reader, &m->parts[PART_WEIGHTS], err);
    reader_close(&reader);
    record_free(&origin.record);
    return status;
}

moiety_status moiety_model_load(moiety_model **out, const char *folder, int threads,
                                moiety_error *err)
{
    *out = NULL;
    const fenv_t callers = float_mode_pin();
    file_path found;
    moiety_status status = find_model_folder(&found, folder, err);
    if (!status) status = model_begin(out, found.text, threads, err);
    if (!status) status = read_folder(*out, err);
    float_mode_restore(&callers);
    return model_finish(out, status);
}

/* A copy reads the tokenizer's files as if they lay beside the model's config. */
static moiety_status fit_tokenizer(tokenizer *t, const moiety_model *m, moiety_error *err)
{
    const run_state state = model_state(m);
    json_object *config = state_config(&state);
    const moiety_status status = tokenizer_move(t, config, err);
    json_object_put(config);
    return status;
}

moiety_status moiety_model_set_tokenizer(moiety_model *m, const char *name, moiety_error *err)
{
    const fenv_t callers = float_mode_pin();
    tokenizer named = {0};
    moiety_status status = model_require_text(m, err);
    if (!status) status = tokenizer_read_named(&named, name, err);
    if (!status && named.file_count && (status = fit_tokenizer(&named, m, err)))
        error_prefix(err, "%s", name);
    tokenizer_free(status ? &named : &m->tokenizer);
    if (!status) m->tokenizer = named;
    float_mode_restore(&callers);
    return status;
}

void moiety_model_free(moiety_model *m)
{
    if (!m) return;
    for (state_part part = 0; part < PART_COUNT; part++) flat_buffer_free(&m->parts[part]);
    local_model_free(&m->net);
    device_close(m->dev);
    record_free(&m->record);
    tokenizer_free(&m->tokenizer);
    config_free(&m->config);
    free(m);
}

int64_t moiety_model_vocab_size(const moiety_model *m)
{
    return is_classifier(&m->net.param_table.spec) ? 0 : m->net.param_table.spec.vocab;
}

int64_t moiety_model_class_count(const moiety_model *m)
{
    return is_classifier(&m->net.param_table.spec) ? m->net.param_table.spec.vocab : 0;
}

moiety_status model_require_text(const moiety_model *m, moiety_error *err)
{
    if (!moiety_model_class_count(m)) return MOIETY_OK;
    return REFUSE(err, "%s classifies images, and knows no text; evaluate it on images",
                  m->name.text);
}

moiety_status model_open_runner(moiety_model *m, runner *r, runner_limits limits, const char *fix,
                                moiety_error *err)
{
    const moiety_status status = runner_plan(r, &m->net, limits, err);
    if (status) return status;
    const double available = m->dev->memory->available(m->dev);
    if ((double)r->worst_bytes > available)
        return REFUSE(
            err, "too big for memory: this takes %s beside the weights, and %s is available; %s",
            text_bytes((double)r->worst_bytes).text, text_bytes(available).text, fix);
    return runner_allocate(r, m->dev, err);
}
