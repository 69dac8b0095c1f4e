/* The limits on a YAML document. */
#pragma once

#include "formats/yaml.h"

/* Before it is loaded, for libyaml's time grows with the square of the depth and of the anchors.
 * What is not YAML is left for the loading to report. */
moiety_status yaml_check_text(const char *text, size_t size, const char *name, moiety_error *err);

/* Once it is loaded, for aliases can make a short text stand for a huge or endless value. */
moiety_status yaml_check_aliases(yaml_document_t *document, const char *name, moiety_error *err);
