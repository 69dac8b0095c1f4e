/* Finding what a tool works on, and handing back its findings. */
#include "tools/subject.h"

#include <stdio.h>

moiety_status subject_find(subject *s, const char *path, moiety_error *err)
{
    *s = (subject){.is_file = path_exists(path) && !path_is_folder(path), .has = {true}};
    snprintf(s->path.text, sizeof s->path.text, "%s", path);
    if (s->is_file) return MOIETY_OK;
    const moiety_status status = find_folder(&s->path, path, err);
    for (state_part part = PART_WEIGHTS + 1; part < PART_COUNT; part++)
        s->has[part] = has_tensor_files(s->path.text, names_of(part).stem);
    return status;
}

moiety_status subject_list(listing *l, const subject *s, state_part part, moiety_error *err)
{
    return listing_open(l, s->path.text, s->is_file ? NULL : names_of(part).stem, err);
}

moiety_status return_json(char **json, json_object *findings, moiety_status status,
                          moiety_error *err)
{
    *json = status ? NULL : json_line(findings);
    json_object_put(findings);
    return status || *json ? status : FAIL_MEMORY(err);
}
