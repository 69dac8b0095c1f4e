/* Reading the tensors of a PEFT folder, with per-expert keys or with fused ones. */
#pragma once

#include "checkpoint/adapter_folder.h"
#include "checkpoint/reader.h"

/* Gives a table of the base model the adapters whose tensors the folder holds. */
moiety_status adapter_add_to_table(const peft_folder *a, param_table *t, moiety_error *err);

/* Does the work of reader_open_shared for a table that has adapters. */
moiety_status reader_open_adapter(tensor_reader *r, const shared_headers *headers,
                                  const char *folder, state_part part, const param_table *params,
                                  moiety_error *err);
