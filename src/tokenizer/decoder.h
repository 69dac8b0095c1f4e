/* Turning ids back into text as they come, one at a time. */
#pragma once

#include "tokenizer/codec.h"

typedef struct text_decoder text_decoder;

/* The text will go on from that of `prompt`. `codec` is borrowed; NULL stands for `bytes`. */
moiety_status decoder_open(text_decoder **out, const text_codec *codec, const int32_t *prompt,
                           size_t count, moiety_error *err);
void decoder_free(text_decoder *d);

/* Sets `*waits` if the next id could still change this one's text, as when a character is split. */
moiety_status decoder_add(text_decoder *d, int32_t id, bool *waits, moiety_error *err);

/* The text of the ids that were added since it was last taken. Valid until the next call. */
moiety_status decoder_take(text_decoder *d, text_span *text, moiety_error *err);
