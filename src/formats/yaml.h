/* YAML documents, through libyaml, and what their plain scalars mean. */
#pragma once

#include "formats/json.h"

#include <yaml.h>

enum { MAX_YAML_BYTES = 16 << 20 };

/* Parses exactly one document; `name` is for messages. On success, release it with
 * yaml_document_delete. Its root is NULL if it is empty. It is within the limits on size and depth
 * even with its aliases spelled out, so it can be walked without care. */
moiety_status yaml_parse(yaml_document_t *document, const char *text, size_t size, const char *name,
                         moiety_error *err);

/* Likewise for a value that was typed. One that is not YAML and opens no bracket, such as the glob
 * *.txt, is taken as the text it is. */
moiety_status yaml_parse_typed(yaml_document_t *document, const char *text, const char *name,
                               moiety_error *err);

static inline size_t yaml_line(const yaml_node_t *node)
{
    return node->start_mark.line + 1;
}

/* A scalar's text; NULL for a list or a mapping. */
const char *yaml_text(const yaml_node_t *node);

/* Each says whether the node is such a thing. Numbers may be written 3e-4 or 1_000, and truth as
 * true, True, yes or on. A whole number may be written 1e3. */
bool yaml_is_null(const yaml_node_t *node);
bool yaml_to_bool(const yaml_node_t *node, bool *value);
bool yaml_to_integer(const yaml_node_t *node, int64_t *value);
bool yaml_to_number(const yaml_node_t *node, double *value);

/* The same value as JSON, in which quoted scalars stay strings. */
moiety_status yaml_to_json(json_object **out, yaml_document_t *document, const yaml_node_t *node,
                           moiety_error *err);

/* That of a whole file, which may be JSON itself. */
moiety_status yaml_read_json(json_object **out, const char *path, moiety_error *err);
