/* Decodes generated ids as they arrive, and collects their text. */
#include "infer/token_stream.h"

#include "base/float_mode.h"

moiety_status token_stream_begin(token_stream *s, const text_codec *codec, const int32_t *context,
                                 size_t count, moiety_error *err)
{
    token_stream_free(s);
    if (!buffer_reserve(&s->text, 1) || !buffer_reserve(&s->ids, 1)) return FAIL_MEMORY(err);
    return decoder_open(&s->decoder, codec, context, count, err);
}

/* With `with_text`, the last token comes with all text that the callback has not yet received. */
static moiety_status emit_last(token_stream *s, bool with_text, moiety_error *err)
{
    text_span text = {""};
    const moiety_status status = with_text ? decoder_take_text(s->decoder, &text, err) : MOIETY_OK;
    if (status) return status;
    buffer_add(&s->text, text.bytes, text.size);
    if (s->emit && !s->stopped) {
        const int32_t id = ((const int32_t *)s->ids.bytes)[s->ids.size / sizeof id - 1];
        float_mode_restore(s->caller_fenv);
        s->stopped = !s->emit(s->user, id, text.bytes, text.size);
        *s->caller_fenv = float_mode_pin();
    }
    return buffer_status(&s->text, err);
}

moiety_status token_stream_add(token_stream *s, int32_t id, moiety_error *err)
{
    moiety_status status = s->is_pending ? emit_last(s, false, err) : MOIETY_OK;
    if (status || s->stopped) return status;
    buffer_add(&s->ids, &id, sizeof id);
    status = buffer_status(&s->ids, err);
    if (!status) status = decoder_add(s->decoder, id, &s->is_pending, err);
    return status || s->is_pending ? status : emit_last(s, true, err);
}

moiety_status token_stream_end(token_stream *s, moiety_completion *completion, moiety_error *err)
{
    const moiety_status status = s->is_pending ? emit_last(s, true, err) : MOIETY_OK;
    s->is_pending = false;
    completion->text = s->text.bytes;
    completion->text_size = s->text.size;
    completion->ids = (const int32_t *)s->ids.bytes;
    completion->id_count = s->ids.size / sizeof(int32_t);
    return status;
}

void token_stream_free(token_stream *s)
{
    decoder_free(s->decoder);
    buffer_free(&s->ids);
    buffer_free(&s->text);
    *s = (token_stream){.emit = s->emit, .user = s->user, .caller_fenv = s->caller_fenv};
}
