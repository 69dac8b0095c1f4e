/* From JSON text to Jansson's values. Jansson's own parser reports a failed allocation as bad
 * syntax, or drops a character, and so could make a sound checkpoint look damaged. */
#pragma once

#include "base/error.h"

#include <jansson.h>

/* Takes any value, but no key twice, and U+0000 only in strings and with `allows_zeros`. Bad input
 * leaves the line's number and the cause in `err`, as in "3: not valid JSON: expected a colon".
 *
 * Python writes numbers that Jansson cannot hold. A whole one past 64 bits becomes a real. NaN and
 * the infinities become what transformers 5 writes for them, as in {"__float__": "-Infinity"}. */
moiety_status json_load_text(json_t **out, const char *text, size_t size, bool allows_zeros,
                             moiety_error *err);

/* For text that moiety wrote itself. NULL without memory. */
json_t *json_load_own(const char *text);
