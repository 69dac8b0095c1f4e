/* How each part of a model lists its settings (see settings.h). */
#pragma once

#include "formats/json.h"

#include <math.h>

/* One setting of a model. It is not recorded if it has its default value, so that the record
 * matches those of checkpoints from before the setting existed. */
typedef struct {
    const char *key;
    double value, default_value;
    enum { INTEGER, REAL, FLAG, STRING } type;
    bool affects_shapes; /* The setting affects the shapes of the tensors. */
    const char *string;
} setting;

/* NaN equals no value, so a setting with this default is always recorded. */
#define NO_DEFAULT NAN

/* It either records settings in `out`, or finds out whether the setting `asked` affects shapes. */
typedef struct {
    json_object *out;
    const char *asked;
    bool affects_shapes;
} settings_sink;

void settings_add(settings_sink *sink, const setting *all, size_t count);

/* Works as settings_add does, and puts `prefix` before each key. */
void settings_add_under(settings_sink *sink, const char *prefix, const setting *all, size_t count);
