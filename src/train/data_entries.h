/* The values of data.train and data.valid: paths, a list of weighted sources, or a fraction. */
#pragma once

#include "base/text.h"
#include "formats/yaml.h"

/* A zeroed struct is an empty list. */
typedef struct {
    text_list patterns; /* of all entries, in order */
    size_t *entry_of;   /* for each pattern */
    text_list names;    /* for each entry */
    double *weights;    /* likewise; the default is 1 */
    bool has_mappings;  /* Some entry is written as {path: ...}. */
    bool has_weights;
    double fraction; /* of the training data that is held out, or 0 */
} data_entries;

/* Reads a value that is not null into an empty list. An error message starts with `key`. Clear the
 * list even after a failure. */
moiety_status data_entries_read(data_entries *list, const char *key, bool allows_fraction,
                                yaml_document_t *document, const yaml_node_t *node,
                                moiety_error *err);
void data_entries_clear(data_entries *list);
