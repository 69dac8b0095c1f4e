/* Initializing the rows that a pretrained model gains when its vocabulary grows. */
#pragma once

#include "checkpoint/reader.h"

/* Returns whether an entry has a row for each token: the embedding, or an untied LM head. */
bool has_token_rows(const param_table *params, int64_t index);

/* Returns how many of an entry's elements the reader's source holds. They are the first ones. */
int64_t reader_stored_size(const tensor_reader *r, int64_t index);

/* Sets the elements of an entry that this rank owns, and that the source does not hold, to the mean
 * of the source's rows. */
moiety_status load_new_rows(tensor_cursor *c, const flat_buffer *into, int64_t index,
                            moiety_error *err);
