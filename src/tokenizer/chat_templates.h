/* Finding and replacing the chat templates among a tokenizer's files. */
#pragma once

#include "formats/json.h"
#include "formats/tokenizer.h"

/* Sets `*templates` to an object that maps names, such as "default", to Jinja source. It has no
 * keys if the tokenizer has no template. Release it with json_object_put even after a failure. */
moiety_status chat_templates_of(json_object **templates, const tokenizer *t, moiety_error *err);

/* Like chat_templates_of, for what a user names: a Jinja file, a JSON file with `chat_template`, a
 * tokenizer's folder, or a model in the Hub cache. It is an error if there is no template. */
moiety_status chat_templates_read(json_object **templates, const char *name, moiety_error *err);

/* Makes `templates` the tokenizer's only chat templates. */
moiety_status chat_templates_store(tokenizer *t, const json_object *templates, moiety_error *err);
