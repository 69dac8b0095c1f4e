/* Completing a language model's config from its tokenizer, and preparing both for saving. */
#pragma once

#include "train/inputs.h"

/* Implements data_source.complete_config: takes the vocabulary size and the special token ids from
 * the tokenizer. */
moiety_status text_complete_config(run_inputs *in, const moiety_run *run, const char *checkpoint,
                                   text_list *notes, moiety_error *err);

/* Sets `in->turn_ends`. The data and its loader must be open. */
moiety_status text_find_turn_ends(run_inputs *in, moiety_error *err);

/* Completes the tokenizer and the generation config that checkpoints store. The data must be open.
 */
moiety_status text_prepare_saving(run_inputs *in, const moiety_run *run, text_list *notes,
                                  moiety_error *err);
