/* Enforces the limits on the size and depth of a YAML document. */
#pragma once

#include "formats/yaml.h"

/* Checks a text before it is loaded, because libyaml's time grows with the square of the depth and
 * of the number of anchors. Syntax errors are left for the loader to report. */
moiety_status yaml_check_text(const char *text, size_t size, const char *name, moiety_error *err);

/* Checks a loaded document with its aliases expanded, because they can make a short text expand to
 * a huge or infinite value. */
moiety_status yaml_check_aliases(yaml_document_t *document, const char *name, moiety_error *err);
