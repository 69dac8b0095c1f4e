/* The table of multimodal wrappers. */
#include "model/wrapper.h"

#include "base/integer.h"
#include "model/family.h"

#include <string.h>

static const wrapper wrappers[] = {
    {.model_type = "qwen3_5",
     .architecture = "Qwen3_5ForConditionalGeneration",
     .text_type = "qwen3_5_text",
     .carried_prefixes = "model.visual. mtp."},
    {.model_type = "qwen3_5_moe",
     .architecture = "Qwen3_5MoeForConditionalGeneration",
     .text_type = "qwen3_5_moe_text",
     .carried_prefixes = "model.visual. mtp."},
    {.model_type = "gemma4",
     .architecture = "Gemma4ForConditionalGeneration",
     .text_type = "gemma4_text",
     .carried_prefixes =
         "model.vision_tower. model.embed_vision. model.audio_tower. model.embed_audio.",
     .is_causal_lm = true},
};

const wrapper *wrapper_at(size_t index)
{
    return index < COUNT_OF(wrappers) ? &wrappers[index] : NULL;
}

const wrapper *wrapper_named(const char *model_type)
{
    for (const wrapper *w = wrappers; model_type && w < wrappers + COUNT_OF(wrappers); w++) {
        if (strcmp(model_type, w->model_type) == 0) return w;
    }
    return NULL;
}

const wrapper *wrapper_around(const char *text_type)
{
    for (const wrapper *w = wrappers; w < wrappers + COUNT_OF(wrappers); w++) {
        if (strcmp(text_type, w->text_type) == 0) return w;
    }
    return NULL;
}

const char *carried_prefixes_of(const char *model_type)
{
    const wrapper *w = wrapper_named(model_type);
    const family *f = family_named(model_type);
    return w ? w->carried_prefixes : f ? f->carried_prefixes : NULL;
}

bool name_has_prefix(const char *name, const char *prefixes)
{
    for (const char *at = prefixes; at && *at; at += strspn(at, " ")) {
        const size_t length = strcspn(at, " ");
        if (strncmp(name, at, length) == 0) return true;
        at += length;
    }
    return false;
}
