/* The input of inspect, diff and convert: a folder or a single file, and the parts of the training
 * state that it has. */
#pragma once

#include "checkpoint/listing.h"
#include "checkpoint/model_folder.h"

typedef struct {
    file_path path;
    bool is_file, is_adapter;
    bool has[PART_COUNT];
} tool_input;

/* Resolves `path` and finds its parts. A folder always counts as having weights, so that
 * tool_input_list reports their absence with a helpful message. */
moiety_status tool_input_find(tool_input *input, const char *path, moiety_error *err);

static inline const char *tool_input_stem(const tool_input *input, state_part part)
{
    return part_stem(part, input->is_adapter);
}

/* Lists the tensors of one part. Free the listing even after a failure. */
moiety_status tool_input_list(listing *l, const tool_input *input, state_part part,
                              moiety_error *err);

/* Ends a public call: sets `*json` to the text of `result`, or to NULL if `status` is a failure. It
 * releases `result` in both cases. */
moiety_status return_json(char **json, json_object *result, moiety_status status,
                          moiety_error *err);
