/* Learns from a made-up conversation which tokens a chat template puts in an assistant's turn. */
#pragma once

#include "records/record_encoder.h"

/* Sets `targets` to the int32_t ids of a conversation's only answer, up to the token that ends it.
 * There are none if the template rejects the conversation. The encoder must have a tokenizer. */
moiety_status sample_turn_targets(const record_encoder *e, bool with_reasoning,
                                  byte_buffer *targets, moiety_error *err);
