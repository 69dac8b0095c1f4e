/* The list of a model's tensors. */
#include "model/catalog.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_TENSORS = 1 << 22 };

static bool is_expert(tensor_role role)
{
    return role >= ROLE_EXPERT_GATE && role <= ROLE_EXPERT_DOWN;
}

static bool is_in_block(tensor_role role)
{
    return role > ROLE_EMBEDDING && role < ROLE_FINAL_NORM;
}

/* It has no elements if the model, or that kind of block, has no such tensor. */
static catalog_entry entry_for(const model_spec *s, tensor_role role, bool routed)
{
    const int64_t width = s->width, head = s->attention.head_dim;
    const int64_t queries = s->attention.heads * head, keys = s->attention.kv_heads * head;
    const int64_t normed = s->qk_norm != QK_NORM_NONE, whole = s->qk_norm == QK_NORM_ALL_HEADS;
    const int64_t dense = routed ? 0 : s->mlp_hidden, shared = routed ? s->shared_hidden : 0;
    const int64_t experts = routed ? s->moe.experts : 0, hidden = routed ? s->moe.hidden : 0;
    const int64_t shapes[ROLE_COUNT][2] = {
        [ROLE_EMBEDDING] = {s->vocab, width},
        [ROLE_ATTENTION_NORM] = {1, width},
        [ROLE_QUERY] = {queries, width},
        [ROLE_KEY] = {keys, width},
        [ROLE_VALUE] = {keys, width},
        [ROLE_QUERY_BIAS] = {s->qkv_bias, queries},
        [ROLE_KEY_BIAS] = {s->qkv_bias, keys},
        [ROLE_VALUE_BIAS] = {s->qkv_bias, keys},
        [ROLE_QUERY_NORM] = {normed, whole ? queries : head},
        [ROLE_KEY_NORM] = {normed, whole ? keys : head},
        [ROLE_ATTENTION_OUT] = {width, queries},
        [ROLE_ATTENTION_OUT_BIAS] = {s->out_bias, width},
        [ROLE_MLP_NORM] = {1, width},
        [ROLE_MLP_GATE] = {dense, width},
        [ROLE_MLP_UP] = {dense, width},
        [ROLE_MLP_DOWN] = {width, dense},
        [ROLE_MLP_GATE_BIAS] = {s->mlp_bias, dense},
        [ROLE_MLP_UP_BIAS] = {s->mlp_bias, dense},
        [ROLE_MLP_DOWN_BIAS] = {s->mlp_bias && dense, width},
        [ROLE_SHARED_GATE] = {shared, width},
        [ROLE_SHARED_UP] = {shared, width},
        [ROLE_SHARED_DOWN] = {width, shared},
        [ROLE_SHARED_ROUTER] = {s->shared_gated && shared, width},
        [ROLE_ROUTER] = {experts, width},
        [ROLE_SELECTION_BIAS] = {s->family->sigmoid, experts},
        [ROLE_EXPERT_GATE] = {hidden, width},
        [ROLE_EXPERT_UP] = {hidden, width},
        [ROLE_EXPERT_DOWN] = {width, hidden},
        [ROLE_FINAL_NORM] = {1, width},
        [ROLE_HEAD] = {s->tied ? 0 : s->vocab, width},
    };
    return (catalog_entry){role, -1, -1, false, shapes[role][0], shapes[role][1]};
}

entry_kind kind_of(const catalog_entry *entry)
{
    static const entry_kind kinds[ROLE_COUNT] = {
        [ROLE_ATTENTION_NORM] = KIND_GAIN,     [ROLE_QUERY_NORM] = KIND_GAIN,
        [ROLE_KEY_NORM] = KIND_GAIN,           [ROLE_MLP_NORM] = KIND_GAIN,
        [ROLE_FINAL_NORM] = KIND_GAIN,         [ROLE_QUERY_BIAS] = KIND_BIAS,
        [ROLE_KEY_BIAS] = KIND_BIAS,           [ROLE_VALUE_BIAS] = KIND_BIAS,
        [ROLE_ATTENTION_OUT_BIAS] = KIND_BIAS, [ROLE_MLP_GATE_BIAS] = KIND_BIAS,
        [ROLE_MLP_UP_BIAS] = KIND_BIAS,        [ROLE_MLP_DOWN_BIAS] = KIND_BIAS,
        [ROLE_SELECTION_BIAS] = KIND_BIAS};
    return kinds[entry->role];
}

int64_t catalog_index(const catalog *c, tensor_role role, int64_t layer, int64_t expert)
{
    if (role == ROLE_EMBEDDING || (role == ROLE_HEAD && c->spec.tied)) return 0;
    if (!is_in_block(role)) return c->block_starts[c->spec.layers] + (role == ROLE_HEAD);
    const int64_t at = c->role_at[layer_is_routed(&c->spec, layer)][role];
    return at < 0 ? -1 : c->block_starts[layer] + at + expert * (role == ROLE_EXPERT_DOWN ? 1 : 2);
}

/* Returns the count of its entries. */
static int64_t lay_out_block(int64_t *role_at, const model_spec *spec, bool routed)
{
    int64_t count = 0;
    for (tensor_role role = ROLE_ATTENTION_NORM; is_in_block(role); role++) {
        const catalog_entry entry = entry_for(spec, role, routed);
        role_at[role] = entry_size(&entry) ? count++ : -1;
    }
    if (!routed || spec->moe.experts == 0) return count;
    role_at[ROLE_EXPERT_DOWN] = role_at[ROLE_EXPERT_GATE] + 2 * spec->moe.experts;
    return role_at[ROLE_EXPERT_DOWN] + spec->moe.experts;
}

static void add_role(catalog *c, tensor_role role, int32_t layer)
{
    catalog_entry entry = entry_for(&c->spec, role, layer >= 0 && layer_is_routed(&c->spec, layer));
    const int64_t copies = is_expert(role) ? c->spec.moe.experts : 1;
    entry.layer = layer;
    for (int32_t expert = 0; entry_size(&entry) && expert < copies; expert++) {
        if (is_expert(role)) entry.expert = expert;
        c->entries[catalog_index(c, role, layer, expert)] = entry;
    }
}

moiety_status catalog_init(catalog *c, const model_spec *spec, moiety_error *err)
{
    *c = (catalog){*spec, .block_starts = calloc((size_t)spec->layers + 1, sizeof(int64_t))};
    if (!c->block_starts) return FAIL_MEMORY(err);
    const int64_t sizes[] = {lay_out_block(c->role_at[0], spec, false),
                             lay_out_block(c->role_at[1], spec, true)};
    c->block_starts[0] = 1;
    for (int64_t layer = 0; layer < spec->layers; layer++)
        c->block_starts[layer + 1] = c->block_starts[layer] + sizes[layer_is_routed(spec, layer)];
    c->count = c->block_starts[spec->layers] + (spec->tied ? 1 : 2);
    if (c->count > MAX_TENSORS)
        return REFUSE(
            err, "the model has %lld tensors, and the limit is %d; lower num_hidden_layers or %s",
            (long long)c->count, MAX_TENSORS, spec->family->count_key);
    c->entries = malloc((size_t)c->count * sizeof *c->entries);
    if (!c->entries) return FAIL_MEMORY(err);
    for (tensor_role role = 0; role < ROLE_COUNT; role++) {
        if (!is_in_block(role)) add_role(c, role, -1);
        for (int32_t layer = 0; is_in_block(role) && layer < spec->layers; layer++)
            add_role(c, role, layer);
    }
    return MOIETY_OK;
}

void catalog_free(catalog *c)
{
    free(c->entries);
    free(c->block_starts);
    *c = (catalog){0};
}

static moiety_status refuse_glob(const catalog *c, const char *glob, moiety_error *err)
{
    const int64_t last = c->spec.layers - 1;
    error_set(err, "'%s' matches no tensor; ", glob);
    if (c->spec.tied && fnmatch(glob, family_name(c->spec.family, ROLE_HEAD), 0) == 0)
        error_append(err, "the head is tied to the embedding, so name %s", catalog_name(c, 0).text);
    else
        error_append(err, "a glob must match the whole of a name, such as %s, %s or %s",
                     catalog_name(c, 0).text,
                     catalog_name(c, catalog_index(c, ROLE_QUERY, 0, 0)).text,
                     catalog_name(c, c->block_starts[last + 1] - 1).text);
    return MOIETY_BAD_INPUT;
}

moiety_status catalog_freeze(catalog *c, const text_list *globs, moiety_error *err)
{
    for (size_t g = 0; g < globs->count; g++) {
        bool matched = false;
        for (int64_t i = 0; i < c->count; i++) {
            if (fnmatch(globs->items[g], catalog_name(c, i).text, 0) == 0)
                matched = c->entries[i].frozen = true;
        }
        if (!matched) return refuse_glob(c, globs->items[g], err);
    }
    if (catalog_first_learner(c)) return MOIETY_OK;
    return REFUSE(err, "every weight is frozen, so there is nothing to train; match fewer");
}

const catalog_entry *catalog_first_learner(const catalog *c)
{
    for (const catalog_entry *entry = c->entries; entry < c->entries + c->count; entry++) {
        if (entry_learns(entry)) return entry;
    }
    return NULL;
}

range catalog_stack(const catalog *c, int64_t index)
{
    const catalog_entry *entry = &c->entries[index];
    if (entry->expert < 0) return (range){index, 1};
    const bool down = entry->role == ROLE_EXPERT_DOWN;
    return (range){catalog_index(c, down ? ROLE_EXPERT_DOWN : ROLE_EXPERT_GATE, entry->layer, 0),
                   (down ? 1 : 2) * c->spec.moe.experts};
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
    return entry_name_from(family_name(c->spec.family, entry->role), entry);
}

double count_parameters(const model_spec *spec, bool active)
{
    const int64_t routed = routed_layers(spec), blocks[] = {spec->layers - routed, routed};
    double total = 0;
    for (tensor_role role = 0; role < ROLE_COUNT; role++) {
        for (int kind = 0; kind <= is_in_block(role) && role != ROLE_SELECTION_BIAS; kind++) {
            const catalog_entry entry = entry_for(spec, role, kind);
            double count = (double)entry_size(&entry);
            if (is_in_block(role)) count *= (double)blocks[kind];
            if (is_expert(role)) count *= (double)(active ? spec->moe.top_k : spec->moe.experts);
            total += count;
        }
    }
    return total;
}
