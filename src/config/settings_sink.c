/* Records a model's settings, or looks one up. */
#include "config/settings_sink.h"

#include <stdio.h>
#include <string.h>

void settings_add_under(settings_sink *sink, const char *prefix, const setting *all, size_t count)
{
    for (const setting *s = all; s < all + count; s++) {
        char key[128];
        snprintf(key, sizeof key, "%s%s", prefix, s->key);
        if (sink->asked && strcmp(key, sink->asked) == 0) sink->affects_shapes |= s->affects_shapes;
        if (sink->asked || s->value == s->default_value) continue;
        json_object_object_add(sink->out, key,
                               s->type == STRING ? json_object_new_string(s->string)
                               : s->type == REAL ? json_object_new_double(s->value)
                               : s->type == FLAG ? json_object_new_boolean(s->value != 0)
                                                 : json_object_new_int64((int64_t)s->value));
    }
}

void settings_add(settings_sink *sink, const setting *all, size_t count)
{
    settings_add_under(sink, "", all, count);
}
