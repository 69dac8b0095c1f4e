/* What inspect, diff and convert work on: a folder or a single file, and the parts that it has. */
#pragma once

#include "checkpoint/listing.h"
#include "checkpoint/model_folder.h"

typedef struct {
    file_path path;
    bool is_file;
    bool has[PART_COUNT];
} subject;

/* A folder counts as having weights, so that the lack of them is explained on listing them. */
moiety_status subject_find(subject *s, const char *path, moiety_error *err);

/* Free it even after a failure. */
moiety_status subject_list(listing *l, const subject *s, state_part part, moiety_error *err);

/* Ends a public call: unless `status` is a failure, gives the findings as text. Releases them. */
moiety_status return_json(char **json, json_object *findings, moiety_status status,
                          moiety_error *err);
