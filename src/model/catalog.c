/* The list of a model's tensors. */
#include "model/catalog.h"

#include <stdio.h>
#include <stdlib.h>

enum { DENSE_PER_BLOCK = ROLE_EXPERT_GATE - ROLE_ATTENTION_NORM, MAX_TENSORS = 1 << 22 };

static bool is_expert(tensor_role role)
{
    return role >= ROLE_EXPERT_GATE && role <= ROLE_EXPERT_DOWN;
}

static bool is_in_block(tensor_role role)
{
    return role > ROLE_EMBEDDING && role < ROLE_FINAL_NORM;
}

static catalog_entry shape_of(const model_spec *spec, tensor_role role)
{
    catalog_entry e = {role, -1, -1, 1, spec->width};
    const attention_spec *a = &spec->attention;
    switch (role) {
    case ROLE_EMBEDDING:
    case ROLE_HEAD: e.rows = spec->vocab; break;
    case ROLE_QUERY:
    case ROLE_ATTENTION_OUT: e.rows = a->heads * a->head_dim; break;
    case ROLE_KEY:
    case ROLE_VALUE: e.rows = a->kv_heads * a->head_dim; break;
    case ROLE_ROUTER: e.rows = spec->moe.experts; break;
    default: e.rows = is_expert(role) ? spec->moe.hidden : 1; break;
    }
    if (role == ROLE_ATTENTION_OUT || role == ROLE_EXPERT_DOWN) { /* back into the model's width */
        e.cols = e.rows;
        e.rows = spec->width;
    }
    return e;
}

int64_t catalog_index(const catalog *c, tensor_role role, int64_t layer, int64_t expert)
{
    const int64_t block = 1 + layer * c->block_size,
                  after_blocks = 1 + c->spec.layers * c->block_size;
    switch (role) {
    case ROLE_EMBEDDING: return 0;
    case ROLE_EXPERT_GATE: return block + DENSE_PER_BLOCK + 2 * expert;
    case ROLE_EXPERT_UP: return block + DENSE_PER_BLOCK + 2 * expert + 1;
    case ROLE_EXPERT_DOWN: return block + DENSE_PER_BLOCK + 2 * c->spec.moe.experts + expert;
    case ROLE_FINAL_NORM: return after_blocks;
    case ROLE_HEAD: return c->spec.tied ? 0 : after_blocks + 1;
    default: return block + (role - ROLE_ATTENTION_NORM);
    }
}

static tensor_role roles_end(const model_spec *spec)
{
    return spec->tied ? ROLE_HEAD : ROLE_COUNT;
}

moiety_status catalog_init(catalog *c, const model_spec *spec, moiety_error *err)
{
    *c = (catalog){.spec = *spec, .block_size = DENSE_PER_BLOCK + 3 * spec->moe.experts};
    c->count = spec->layers * c->block_size + (spec->tied ? 2 : 3);
    if (c->count > MAX_TENSORS)
        return REFUSE(err,
                      "the model has %lld tensors, and the limit is %d; lower num_hidden_layers or "
                      "num_local_experts",
                      (long long)c->count, MAX_TENSORS);
    c->entries = malloc((size_t)c->count * sizeof *c->entries);
    if (!c->entries) return FAIL_MEMORY(err);
    for (tensor_role role = 0; role < roles_end(spec); role++) {
        catalog_entry entry = shape_of(spec, role);
        for (int32_t layer = 0; layer < (is_in_block(role) ? spec->layers : 1); layer++) {
            for (int32_t expert = 0; expert < (is_expert(role) ? spec->moe.experts : 1); expert++) {
                if (is_in_block(role)) entry.layer = layer;
                if (is_expert(role)) entry.expert = expert;
                c->entries[catalog_index(c, role, layer, expert)] = entry;
            }
        }
    }
    return MOIETY_OK;
}

void catalog_free(catalog *c)
{
    free(c->entries);
    *c = (catalog){0};
}

tensor_name entry_name_from(const char *pattern, const catalog_entry *entry)
{
    tensor_name name = {{0}};
    char *out = name.text;
    for (int32_t number = entry->layer; *pattern; pattern++) {
        if (*pattern != '#') {
            *out++ = *pattern;
            continue;
        }
        out += snprintf(out, (size_t)(name.text + sizeof name.text - out), "%d", number);
        number = entry->expert;
    }
    return name;
}

tensor_name catalog_name(const catalog *c, int64_t index)
{
    const catalog_entry *entry = &c->entries[index];
    return entry_name_from(c->spec.family->names[entry->role], entry);
}

double count_parameters(const model_spec *spec, bool active)
{
    double total = 0;
    for (tensor_role role = 0; role < roles_end(spec); role++) {
        const catalog_entry entry = shape_of(spec, role);
        double count = (double)entry_size(&entry);
        if (is_in_block(role)) count *= (double)spec->layers;
        if (is_expert(role)) count *= (double)(active ? spec->moe.top_k : spec->moe.experts);
        total += count;
    }
    return total;
}
