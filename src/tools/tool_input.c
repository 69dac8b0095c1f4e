/* Resolving a tool's input, and returning its result as JSON text. */
#include "tools/tool_input.h"

#include <stdio.h>

moiety_status tool_input_find(tool_input *input, const char *path, moiety_error *err)
{
    *input = (tool_input){.is_file = path_exists(path) && !path_is_folder(path), .has = {true}};
    snprintf(input->path.text, sizeof input->path.text, "%s", path);
    if (input->is_file) return MOIETY_OK;
    const moiety_status status = find_folder(&input->path, path, err);
    input->is_adapter = !status && is_adapter_folder(input->path.text);
    for (state_part part = PART_WEIGHTS + 1; part < PART_COUNT; part++)
        input->has[part] = has_tensor_files(input->path.text, tool_input_stem(input, part));
    return status;
}

moiety_status tool_input_list(listing *l, const tool_input *input, state_part part,
                              moiety_error *err)
{
    return listing_open(l, input->path.text, input->is_file ? NULL : tool_input_stem(input, part),
                        err);
}

moiety_status return_json(char **json, json_object *result, moiety_status status, moiety_error *err)
{
    *json = status ? NULL : json_line(result);
    json_object_put(result);
    return status || *json ? status : FAIL_MEMORY(err);
}
