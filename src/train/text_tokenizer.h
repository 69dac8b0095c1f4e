/* Fitting a language model's config to its tokenizer, and the tokenizer to the checkpoints. */
#pragma once

#include "train/inputs.h"

/* Takes the vocabulary size and the special ids from the tokenizer, as data_source.complete_config.
 */
moiety_status text_complete_config(run_inputs *in, const moiety_run *run, const char *checkpoint,
                                   text_list *notes, moiety_error *err);

/* Once the data is open, completes the tokenizer and the generation config that checkpoints get. */
moiety_status text_prepare_saving(run_inputs *in, const moiety_run *run, text_list *notes,
                                  moiety_error *err);
