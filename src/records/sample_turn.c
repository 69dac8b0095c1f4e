/* Encodes a made-up conversation of one turn. */
#include "records/sample_turn.h"

#define UP_TO_ANSWER                                                                               \
    "{\"messages\": [{\"role\": \"user\", \"content\": \"Hello\"}, "                               \
    "{\"role\": \"assistant\", \"content\": \"Hi\""

moiety_status sample_turn_targets(const record_encoder *e, bool with_reasoning,
                                  byte_buffer *targets, moiety_error *err)
{
    const char *line =
        with_reasoning ? UP_TO_ANSWER ", \"reasoning_content\": \"So\"}]}" : UP_TO_ANSWER "}]}";
    json_object *record = NULL;
    record_columns columns;
    moiety_error ignored;
    targets->size = 0;
    moiety_status status = encoder_reserve_scratch(e->text, 1, &ignored);
    if (!status) encode_scratch_reset(e->text->thread_scratch[0]);
    if (!status) status = json_parse_object(&record, line, strlen(line), "", SHORT_JSON, &ignored);
    if (!status) status = columns_find(&columns, record, &(column_map){0}, "", &ignored);
    if (!status)
        status = record_encode(e, 0, &columns, (text_span){line, strlen(line)}, targets, &ignored);
    int32_t *ids = (int32_t *)targets->bytes;
    size_t count = 0;
    for (size_t i = 0; !status && i < targets->size / sizeof *ids; i++) {
        if (ids[i] >= 0) ids[count++] = ids[i];
    }
    targets->size = count * sizeof *ids;
    json_object_put(record);
    return status == MOIETY_NO_MEMORY ? FAIL_MEMORY(err) : MOIETY_OK;
}
