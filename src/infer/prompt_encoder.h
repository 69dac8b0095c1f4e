/* Turns a record into a prompt for a model, with the chat template, date and end tokens of its
 * training. */
#pragma once

#include "infer/model.h"
#include "records/record_encoder.h"

/* A zeroed struct may be closed. Do not copy it. */
typedef struct {
    const moiety_model *model;
    column_map columns;
    json_object *templates;
    record_encoder records;
    column_set mapped;  /* the mapped columns that some record has had */
    uint16_t omissions; /* what the template has left out of any record, as in record_columns */
    column passed_over; /* the first that any record has had, as in record_columns */
    /* The special token that ends an assistant's turn, or NO_ID. The first conversation sets it. */
    int32_t turn_end_id;
    bool knows_turn_end;
} prompt_encoder;

/* Of the options, it uses `columns` and `chat_template`. Close `e` even after a failure. */
moiety_status prompt_encoder_open(prompt_encoder *e, const moiety_model *m,
                                  const moiety_data_options *options, moiety_error *err);
void prompt_encoder_close(prompt_encoder *e);

/* `line` is the record's JSON. The prompt is valid input for the model. */
moiety_status prompt_encode(prompt_encoder *e, const json_object *record, text_span line,
                            encoded_prompt *prompt, moiety_error *err);

/* Returns the id that ends a prompt's completion besides the model's EOS ids, or NULL. */
static inline const int32_t *prompt_stop_id(const prompt_encoder *e, const encoded_prompt *prompt)
{
    return prompt->is_conversation && e->turn_end_id != NO_ID ? &e->turn_end_id : NULL;
}

/* Returns a note on the omissions that matter in a prompt, or NULL if there have been none. */
const char *prompt_encoder_note(const prompt_encoder *e);
