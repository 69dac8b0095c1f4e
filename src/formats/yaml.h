/* Loads YAML with libyaml, interprets its scalars, and converts it to JSON values. */
#pragma once

#include "formats/json.h"

#include <yaml.h>

enum { MAX_YAML_BYTES = 16 << 20 };

/* Parses exactly one document; `name` is for messages. On success, release it with
 * yaml_document_delete. Its root is NULL if it is empty. It is within the limits on size and depth
 * even with its aliases expanded, so a recursive walk over it is safe. */
moiety_status yaml_parse(yaml_document_t *document, const char *text, size_t size, const char *name,
                         moiety_error *err);

/* Parses the value of a command-line override, as yaml_parse does. A value that is not valid YAML
 * and does not start with a bracket, such as the glob *.txt, becomes a string. */
moiety_status yaml_parse_override(yaml_document_t *document, const char *text, const char *name,
                                  moiety_error *err);

static inline size_t yaml_line(const yaml_node_t *node)
{
    return node->start_mark.line + 1;
}

/* Returns a scalar's text, or NULL for a list or a mapping. */
const char *yaml_text(const yaml_node_t *node);

/* These treat a node that is not a list as a list of one. */
size_t yaml_item_count(const yaml_node_t *node);
const yaml_node_t *yaml_item(yaml_document_t *document, const yaml_node_t *node, size_t index);

/* These return whether the node is a scalar of that type, and store its value. A number may be
 * written as 3e-4 or 1_000, an integer also as 1e3, and a boolean as true, True, yes or on. */
bool yaml_is_null(const yaml_node_t *node);
bool yaml_to_bool(const yaml_node_t *node, bool *value);
bool yaml_to_integer(const yaml_node_t *node, int64_t *value);
bool yaml_to_number(const yaml_node_t *node, double *value);

/* Converts a node to a JSON value. Quoted scalars stay strings. */
moiety_status yaml_to_json(json_object **out, yaml_document_t *document, const yaml_node_t *node,
                           moiety_error *err);

/* Reads a YAML or JSON file as a JSON value. Release `*out` with json_object_put. */
moiety_status yaml_read_json(json_object **out, const char *path, moiety_error *err);
