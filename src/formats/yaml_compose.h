/* From libyaml's events to its document. */
#pragma once

#include "formats/yaml.h"

/* Does what yaml_parser_load does, which leaks a node if its list of nodes cannot grow. The text
 * must have passed yaml_check_text. After a failure the cause is in `parser`, or else is memory. */
bool yaml_compose(yaml_parser_t *parser, yaml_document_t *document);
