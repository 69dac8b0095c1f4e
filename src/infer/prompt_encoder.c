/* Encodes records as a model's prompts. */
#include "infer/prompt_encoder.h"

#include "infer/generate.h"
#include "records/sample_turn.h"
#include "tokenizer/chat_templates.h"

/* A tokenizer whose ids cannot be decoded is refused before any work is done. */
static moiety_status check_tokenizer(const record_encoder *records, moiety_error *err)
{
    if (!records->text) return REFUSE(err, "%s", records->why_no_text.message);
    text_decoder *decoder;
    const moiety_status status = decoder_open(&decoder, encoder_codec(records->text), NULL, 0, err);
    decoder_free(decoder);
    return status;
}

moiety_status prompt_encoder_open(prompt_encoder *e, const moiety_model *m,
                                  const moiety_data_options *options, moiety_error *err)
{
    *e = (prompt_encoder){.model = m, .turn_end_id = NO_ID};
    moiety_status status = column_map_parse(&e->columns, options->columns, err);
    if (status) error_prefix(err, "--columns");
    if (!status && options->chat_template)
        status = chat_templates_read(&e->templates, options->chat_template, err);
    const record_rules rules = {.tokenizer = &m->tokenizer,
                                .end_ids = m->params.spec.end_ids,
                                .end_count = (size_t)m->params.spec.end_count,
                                .columns = &e->columns,
                                .chat_templates = e->templates,
                                .date = *m->trained.chat_date.text ? m->trained.chat_date
                                                                   : chat_date_today(),
                                .columns_option = "--columns ",
                                .template_option = "--chat-template"};
    if (!status) status = record_encoder_open(&e->records, &rules, err);
    if (!status && (status = check_tokenizer(&e->records, err)))
        error_prefix(err, "%s", m->name.text);
    return status;
}

void prompt_encoder_close(prompt_encoder *e)
{
    record_encoder_close(&e->records);
    json_object_put(e->templates);
    column_map_clear(&e->columns);
}

/* A base model's config seldom lists the token with which a template ends a turn. That token is
 * the last target of a conversation in training. */
static moiety_status find_turn_end(prompt_encoder *e, moiety_error *err)
{
    e->knows_turn_end = true;
    byte_buffer targets = {0};
    const moiety_status status = sample_turn_targets(&e->records, false, &targets, err);
    const int32_t *ids = (const int32_t *)targets.bytes;
    const size_t count = targets.size / sizeof *ids;
    if (count && encoder_is_special(e->records.text, ids[count - 1]))
        e->turn_end_id = ids[count - 1];
    buffer_free(&targets);
    return status;
}

moiety_status prompt_encode(prompt_encoder *e, const json_object *record, text_span line,
                            encoded_prompt *prompt, moiety_error *err)
{
    record_columns columns;
    moiety_status status =
        columns_find_prompt(&columns, record, &e->columns, e->records.rules.columns_option, err);
    if (!status) status = record_encode_prompt(&e->records, &columns, line, prompt, err);
    if (!status && prompt->is_conversation && !e->knows_turn_end) status = find_turn_end(e, err);
    if (status) return status;
    if (!e->passed_over) e->passed_over = columns.passed_over;
    e->mapped |= columns.mapped;
    e->omissions |= columns.omissions;
    return check_prompt(e->model, prompt->text.size, &prompt->ids, err);
}

const char *prompt_encoder_note(const prompt_encoder *e)
{
    if (e->omissions >> OMITS_MESSAGE & 1)
        return "the chat template leaves out system or tool messages, so the model does not see "
               "them; --chat-template can name another template";
    if (e->omissions >> OMITS_TOOLS & 1)
        return "the chat template leaves out the tools, so the model does not see them; "
               "--chat-template can name another template";
    return NULL;
}
