/* Describing adapters by the names of the tensors that they belong to. */
#include "config/lora_json.h"

json_object *lora_to_json(const param_table *t)
{
    json_object *all = json_object_new_object();
    for (int64_t i = 0; i < t->base_count; i++) {
        const param_info *p = &t->entries[i];
        const lora_pair *pair = lora_pair_of(p->decl, p->part);
        const bool starts_pair = pair && pair->first_part == p->part && p->expert <= 0;
        if (!starts_pair && !p->in_adapter) continue;
        json_object *entry = json_object_new_object();
        if (p->in_adapter)
            json_object_object_add(entry, "trains", json_object_new_boolean(!p->frozen));
        if (starts_pair) {
            json_object_object_add(entry, "rank", json_object_new_int64(pair->rank));
            json_object_object_add(entry, "alpha", json_object_new_double(pair->alpha));
            json_object_object_add(entry, "parts", json_object_new_int(pair->parts));
        }
        json_object_object_add(all, param_name(t, i, NAME_UNSTACKED).text, entry);
    }
    return all;
}

moiety_status lora_from_json(param_table *t, const json_object *description, moiety_error *err)
{
    size_t found = 0;
    lora_begin(t);
    for (int64_t i = 0; i < t->count; i++) {
        param_info *p = &t->entries[i];
        const json_object *entry =
            json_object_object_get(description, param_name(t, i, NAME_UNSTACKED).text);
        if (json_has(entry, "trains"))
            lora_keep_in_adapter(p, json_is_true(json_object_object_get(entry, "trains")));
        const int64_t rank = json_as_int(json_object_object_get(entry, "rank")),
                      parts = json_as_int(json_object_object_get(entry, "parts"));
        const bool starts_pair = p->decl->projection && p->expert <= 0 &&
                                 !lora_pair_of(p->decl, p->part) && rank >= 1 &&
                                 rank <= MAX_LORA_RANK && parts >= 1 &&
                                 parts <= (p->decl->experts ? p->decl->parts - p->part : 1);
        if (starts_pair)
            lora_add_pair(&t->decls[p->decl - t->decls], p->part, (int)parts, rank,
                          json_as_double(json_object_object_get(entry, "alpha")));
        found += starts_pair || (p->in_adapter && !json_has(entry, "rank"));
    }
    const moiety_status status = lora_finish(t, err);
    if (status || (has_adapters(t) && found == json_key_count(description))) return status;
    return REFUSE(err, "the description of the adapters does not fit the model's tensors");
}
