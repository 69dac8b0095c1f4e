/* A parameter table's adapters as JSON, for a serialized model. */
#pragma once

#include "formats/json.h"
#include "model/lora.h"

json_object *lora_to_json(const param_table *t);

/* Gives a table of the base model the adapters that lora_to_json described. */
moiety_status lora_from_json(param_table *t, const json_object *description, moiety_error *err);
