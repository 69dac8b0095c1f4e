/* Fitting a language model's config to its tokenizer, and the tokenizer to the checkpoints. */
#include "train/text_tokenizer.h"

#include "data/files.h"
#include "tokenizer/saving.h"

#include <string.h>

static bool have_same_fingerprint(const tokenizer *a, const tokenizer *b)
{
    return strcmp(tokenizer_fingerprint(a).text, tokenizer_fingerprint(b).text) == 0;
}

/* The model's own may be the named one as it was saved. */
static moiety_status note_other_tokenizer(const run_inputs *in, const moiety_run *run,
                                          text_list *notes, moiety_error *err)
{
    if (!run->data.tokenizer || !in->has_start || in->copy) return MOIETY_OK;
    tokenizer own;
    const bool differs = tokenizer_read(&own, in->start.text, NULL) == MOIETY_OK &&
                         own.kind != TOKENIZER_NONE &&
                         !have_same_fingerprint(&own, &in->tokenizer) &&
                         !have_same_fingerprint(&own, &in->saved_tokenizer);
    tokenizer_free(&own);
    if (!differs) return MOIETY_OK;
    return text_list_add(notes, err,
                         "data.tokenizer is not the tokenizer of %s, whose weights may "
                         "know other ids; leave it out to use that one",
                         run->model.from);
}

/* Takes over `value`. */
static moiety_status add_if_left_out(run_inputs *in, const moiety_run *run, const char *key,
                                     json_object *value, moiety_error *err)
{
    const bool given = json_has(in->config.values, key);
    const moiety_status status =
        given ? MOIETY_OK : inputs_set_config_key(in, run, key, value, err);
    json_object_put(value);
    return status;
}

/* A run that resumes keeps its vocabulary's size, though the tokenizer's files may have gained or
 * lost an added token. */
static moiety_status read_saved_vocab(long long *ids, const char *checkpoint, moiety_error *err)
{
    json_object *config;
    const moiety_status status =
        json_read_object(&config, path_join(checkpoint, "config.json").text, SHORT_JSON, NULL);
    const json_object *saved = json_object_object_get(config, "vocab_size");
    if (json_object_is_type(saved, json_type_int)) *ids = json_as_int(saved);
    json_object_put(config);
    return status == MOIETY_NO_MEMORY ? FAIL_MEMORY(err) : MOIETY_OK;
}

/* transformers' defaults are for each family's own tokenizer. They stand beside one that this
 * program cannot read. */
moiety_status text_complete_config(run_inputs *in, const moiety_run *run, const char *checkpoint,
                                   text_list *notes, moiety_error *err)
{
    text_encoder *e = NULL;
    moiety_status status = encoder_open(&e, &in->tokenizer, -1, err);
    if (!e) return status == MOIETY_BAD_INPUT ? MOIETY_OK : status;
    long long ids = encoder_id_count(e);
    const long long end = encoder_end_id(e);
    const bool is_bytes = !encoder_codec(e);
    encoder_free(e);
    if (checkpoint && !is_bytes) status = read_saved_vocab(&ids, checkpoint, err);
    if (!status && !json_has(in->config.values, "vocab_size"))
        status = text_list_add(notes, err,
                               "the model's config leaves out vocab_size; taking %lld, for %s", ids,
                               is_bytes ? "bytes" : "the tokenizer");
    if (!status) status = add_if_left_out(in, run, "vocab_size", json_object_new_int64(ids), err);
    if (!status)
        status = add_if_left_out(in, run, "eos_token_id",
                                 is_bytes || end < 0 ? NULL : json_object_new_int64(end), err);
    if (!status) status = add_if_left_out(in, run, "bos_token_id", NULL, err);
    return status ? status : add_if_left_out(in, run, "pad_token_id", NULL, err);
}

/* Training ids that go beyond the bytes are some tokenizer's, so a validation text that is read as
 * bytes would give a loss of no meaning. */
static moiety_status refuse_text_beside_ids(const run_inputs *in, const moiety_run *run,
                                            moiety_error *err)
{
    if (!in->valid.has_text || in->train.stream.largest_id < BYTE_IDS) return MOIETY_OK;
    return REFUSE(err,
                  "%s: data.valid is text, but no tokenizer is named for the ids of data.train; "
                  "name it with data.tokenizer, or give data.valid as ids too",
                  run_place(run, "data.valid"));
}

/* Ids that come without a tokenizer are only taken for bytes if there are 256 of them. */
static moiety_status assume_bytes(run_inputs *in, const moiety_run *run, text_list *notes,
                                  moiety_error *err)
{
    const bool fits = in->spec.vocab == BYTE_IDS;
    if (in->tokenizer.kind != TOKENIZER_NONE) return MOIETY_OK;
    if (!fits && !in->train.has_text) return refuse_text_beside_ids(in, run, err);
    in->tokenizer.kind = TOKENIZER_BYTES;
    if (fits) return MOIETY_OK;
    return text_list_add(notes, err,
                         "the model has %lld ids and no tokenizer; reading the text as bytes, "
                         "unless data.tokenizer names one",
                         (long long)in->spec.vocab);
}

moiety_status text_prepare_saving(run_inputs *in, const moiety_run *run, text_list *notes,
                                  moiety_error *err)
{
    json_object *config = config_for_saving(&in->config, &in->spec);
    moiety_status status = assume_bytes(in, run, notes, err);
    int32_t end = -1;
    if (!status)
        status = tokenizer_for_saving(&in->saved_tokenizer, &end, &in->tokenizer, config,
                                      first_end_id(&in->spec), err);
    json_object_put(config);
    if (!status) status = config_stop_at(&in->config, &in->spec, end, err);
    return status ? status : note_other_tokenizer(in, run, notes, err);
}
