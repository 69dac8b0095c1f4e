/* The list of a model's tensors. */
#include "model/param_table.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_GLOBS = 4096 };

/* Each gives an entry with no elements if there is no such tensor. */

static param_info end_entry(const model_spec *s, tensor_role role)
{
    const bool images = is_classifier(s);
    const int64_t width = s->width, learned = s->encoders.at->positions.kind == POSITIONS_LEARNED;
    const int64_t shapes[ROLE_COUNT][2] = {
        [ROLE_EMBEDDING] = {images ? width : s->vocab, images ? patch_size(&s->image) : width},
        [ROLE_EMBEDDING_BIAS] = {images, width},
        [ROLE_CLASS_TOKEN] = {s->image.class_token, width},
        [ROLE_POSITIONS] = {learned ? image_tokens(&s->image) : 0, width},
        [ROLE_FINAL_NORM] = {1, width},
        [ROLE_FINAL_NORM_BIAS] = {images, width},
        [ROLE_HEAD] = {s->tied ? 0 : s->vocab, width},
        [ROLE_HEAD_BIAS] = {images, s->vocab},
    };
    return (param_info){role, -1, -1, false, shapes[role][0], shapes[role][1]};
}

static param_info block_entry(const model_spec *s, const layer_spec *l, tensor_role role)
{
    const int64_t width = l->width, head = l->attention.head_dim;
    const int64_t queries = l->attention.heads * head, all_keys = l->attention.kv_heads * head;
    const int64_t keys = l->joined_qkv ? 0 : all_keys, first = queries + 2 * (all_keys - keys);
    const int64_t normed = l->qk_norm != QK_NORM_NONE, whole = l->qk_norm == QK_NORM_ALL_HEADS;
    const int64_t dense = l->mlp_hidden, shared = l->shared_hidden, ups = up_parts(l) - 1;
    const int64_t experts = l->moe.experts, hidden = l->moe.hidden;
    const int64_t shapes[ROLE_COUNT][2] = {
        [ROLE_ATTENTION_NORM] = {1, width},
        [ROLE_ATTENTION_NORM_BIAS] = {l->layer_norm, width},
        [ROLE_QUERY] = {first, width},
        [ROLE_KEY] = {keys, width},
        [ROLE_VALUE] = {keys, width},
        [ROLE_QUERY_BIAS] = {l->qkv_bias, first},
        [ROLE_KEY_BIAS] = {l->qkv_bias, keys},
        [ROLE_VALUE_BIAS] = {l->qkv_bias, keys},
        [ROLE_QUERY_NORM] = {normed, whole ? queries : head},
        [ROLE_KEY_NORM] = {normed, whole ? keys : head},
        [ROLE_ATTENTION_OUT] = {width, queries},
        [ROLE_ATTENTION_OUT_BIAS] = {l->out_bias, width},
        [ROLE_MLP_NORM] = {1, width},
        [ROLE_MLP_NORM_BIAS] = {l->layer_norm, width},
        [ROLE_CLOSING_NORM] = {l->closing_norm, width},
        [ROLE_CLOSING_NORM_BIAS] = {l->closing_norm, width},
        [ROLE_MLP_GATE] = {dense, width},
        [ROLE_MLP_UP] = {ups * dense, width},
        [ROLE_MLP_DOWN] = {width, dense},
        [ROLE_MLP_GATE_BIAS] = {l->mlp_bias, dense},
        [ROLE_MLP_UP_BIAS] = {l->mlp_bias, ups * dense},
        [ROLE_MLP_DOWN_BIAS] = {l->mlp_bias && dense, width},
        [ROLE_SHARED_GATE] = {shared, width},
        [ROLE_SHARED_UP] = {shared, width},
        [ROLE_SHARED_DOWN] = {width, shared},
        [ROLE_SHARED_ROUTER] = {l->shared_gated && shared, width},
        [ROLE_ROUTER] = {experts, width},
        [ROLE_SELECTION_BIAS] = {s->family->selection_bias, experts},
        [ROLE_EXPERT_GATE] = {hidden, width},
        [ROLE_EXPERT_UP] = {ups * hidden, width},
        [ROLE_EXPERT_DOWN] = {width, hidden},
        [ROLE_EXPERT_GATE_BIAS] = {l->mlp_bias, hidden},
        [ROLE_EXPERT_DOWN_BIAS] = {l->mlp_bias && hidden, width},
    };
    return (param_info){role, -1, -1, false, shapes[role][0], shapes[role][1]};
}

entry_kind kind_of(const param_info *entry)
{
    switch (entry->role) {
    case ROLE_ATTENTION_NORM:
    case ROLE_QUERY_NORM:
    case ROLE_KEY_NORM:
    case ROLE_MLP_NORM:
    case ROLE_CLOSING_NORM:
    case ROLE_FINAL_NORM: return KIND_GAIN;
    case ROLE_EMBEDDING_BIAS:
    case ROLE_CLASS_TOKEN:
    case ROLE_ATTENTION_NORM_BIAS:
    case ROLE_QUERY_BIAS:
    case ROLE_KEY_BIAS:
    case ROLE_VALUE_BIAS:
    case ROLE_ATTENTION_OUT_BIAS:
    case ROLE_MLP_NORM_BIAS:
    case ROLE_CLOSING_NORM_BIAS:
    case ROLE_MLP_GATE_BIAS:
    case ROLE_MLP_UP_BIAS:
    case ROLE_MLP_DOWN_BIAS:
    case ROLE_SELECTION_BIAS:
    case ROLE_EXPERT_GATE_BIAS:
    case ROLE_EXPERT_DOWN_BIAS:
    case ROLE_FINAL_NORM_BIAS:
    case ROLE_HEAD_BIAS: return KIND_BIAS;
    case ROLE_EMBEDDING:
    case ROLE_POSITIONS:
    case ROLE_QUERY:
    case ROLE_KEY:
    case ROLE_VALUE:
    case ROLE_ATTENTION_OUT:
    case ROLE_MLP_GATE:
    case ROLE_MLP_UP:
    case ROLE_MLP_DOWN:
    case ROLE_SHARED_GATE:
    case ROLE_SHARED_UP:
    case ROLE_SHARED_DOWN:
    case ROLE_SHARED_ROUTER:
    case ROLE_ROUTER:
    case ROLE_EXPERT_GATE:
    case ROLE_EXPERT_UP:
    case ROLE_EXPERT_DOWN:
    case ROLE_HEAD:
    case ROLE_COUNT: break;
    }
    return KIND_MATRIX;
}

/* How far apart two experts' entries of a role lie. */
static int64_t expert_stride(const param_table *c, tensor_role role, int64_t layer)
{
    const bool takes_turns = role == ROLE_EXPERT_GATE || role == ROLE_EXPERT_UP;
    return takes_turns && c->role_at[layer][ROLE_EXPERT_UP] >= 0 ? 2 : 1;
}

int64_t param_table_index(const param_table *c, tensor_role role, int64_t layer, int64_t expert)
{
    if (role == ROLE_HEAD && c->spec.tied) return 0;
    const int64_t at = c->role_at[is_in_block(role) ? layer : c->spec.layers][role];
    return at < 0 || !is_of_experts(role) ? at : at + expert * expert_stride(c, role, layer);
}

static param_info entry_at(const model_spec *spec, tensor_role role, int64_t layer)
{
    if (!is_in_block(role)) return end_entry(spec, role);
    const layer_spec l = layer_at(spec, layer);
    param_info entry = block_entry(spec, &l, role);
    entry.layer = (int32_t)layer;
    return entry;
}

static int64_t copies_of(const model_spec *spec, tensor_role role)
{
    return is_of_experts(role) ? spec->moe.experts : 1;
}

/* Numbers the roles from `first` up to `end`, or with entries to fill, fills those. */
static void lay_out_roles(param_table *c, tensor_role first, tensor_role end, int64_t layer)
{
    for (tensor_role role = first; role < end; role++) {
        param_info entry = entry_at(&c->spec, role, layer);
        const int64_t copies = param_size(&entry) ? copies_of(&c->spec, role) : 0;
        for (int32_t expert = 0; c->entries && expert < copies; expert++) {
            if (is_of_experts(role)) entry.expert = expert;
            c->entries[param_table_index(c, role, layer, expert)] = entry;
        }
        if (c->entries) continue;
        const int64_t at = role == ROLE_EXPERT_UP ? c->count - copies + 1 : c->count;
        c->role_at[layer][role] = copies ? (int32_t)at : -1;
        c->count += copies;
    }
}

static void lay_out(param_table *c)
{
    lay_out_roles(c, ROLE_EMBEDDING, ROLE_ATTENTION_NORM, c->spec.layers);
    for (int64_t layer = 0; layer < c->spec.layers; layer++)
        lay_out_roles(c, ROLE_ATTENTION_NORM, ROLE_FINAL_NORM, layer);
    lay_out_roles(c, ROLE_FINAL_NORM, ROLE_COUNT, c->spec.layers);
}

moiety_status param_table_init(param_table *c, const model_spec *spec, moiety_error *err)
{
    *c = (param_table){*spec, .role_at = calloc((size_t)spec->layers + 1, sizeof *c->role_at)};
    if (!c->role_at) return FAIL_MEMORY(err);
    lay_out(c);
    c->entries = malloc((size_t)(c->count + 1) * sizeof *c->entries);
    if (!c->entries) return FAIL_MEMORY(err);
    lay_out(c);
    return MOIETY_OK;
}

void param_table_free(param_table *c)
{
    free(c->entries);
    free(c->role_at);
    *c = (param_table){0};
}

static moiety_status refuse_glob(const param_table *c, const char *glob, moiety_error *err)
{
    error_set(err, "'%.200s' matches no tensor; ", glob);
    if (c->spec.tied && fnmatch(glob, role_name(c->spec.family, ROLE_HEAD), 0) == 0)
        error_append(err, "the head is tied to the embedding, so name %s",
                     param_saved_name(c, 0).text);
    else
        error_append(err, "a glob must match the whole of a name, such as %s, %s or %s",
                     param_saved_name(c, 0).text,
                     param_saved_name(c, param_table_index(c, ROLE_QUERY, 0, 0)).text,
                     param_saved_name(c, param_table_index(c, ROLE_FINAL_NORM, 0, 0) - 1).text);
    return MOIETY_BAD_INPUT;
}

moiety_status param_table_freeze(param_table *c, const text_list *globs, moiety_error *err)
{
    if (globs->count > MAX_GLOBS)
        return REFUSE(err, "there are %zu globs, and the limit is %d; match many tensors with *",
                      globs->count, MAX_GLOBS);
    bool matched[MAX_GLOBS] = {0};
    for (int64_t i = 0; globs->count && i < c->count; i++) {
        const tensor_name name = param_saved_name(c, i);
        for (size_t g = 0; g < globs->count; g++) {
            if (!(matched[g] && c->entries[i].frozen) &&
                fnmatch(globs->items[g], name.text, 0) == 0)
                matched[g] = c->entries[i].frozen = true;
        }
    }
    for (size_t g = 0; g < globs->count; g++) {
        if (!matched[g]) return refuse_glob(c, globs->items[g], err);
    }
    if (first_trainable_param(c)) return MOIETY_OK;
    return REFUSE(err, "every weight is frozen, so there is nothing to train; match fewer");
}

const param_info *first_trainable_param(const param_table *c)
{
    for (const param_info *entry = c->entries; entry < c->entries + c->count; entry++) {
        if (param_is_trainable(entry)) return entry;
    }
    return NULL;
}

range params_stacked_with(const param_table *c, int64_t index)
{
    const param_info *entry = &c->entries[index];
    if (entry->expert < 0) return (range){index, 1};
    const tensor_role role = entry->role == ROLE_EXPERT_UP ? ROLE_EXPERT_GATE : entry->role;
    return (range){param_table_index(c, role, entry->layer, 0),
                   expert_stride(c, role, entry->layer) * c->spec.moe.experts};
}

tensor_name param_name_from(const char *pattern, const param_info *entry)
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

tensor_name param_saved_name(const param_table *c, int64_t index)
{
    const param_info *entry = &c->entries[index];
    return param_name_from(role_name(c->spec.family, entry->role), entry);
}

int64_t count_tensors(const model_spec *spec)
{
    int64_t count = 0;
    for (tensor_role role = 0; role < ROLE_COUNT; role++) {
        for (int64_t layer = 0; layer < (is_in_block(role) ? spec->layers : 1); layer++) {
            const param_info entry = entry_at(spec, role, layer);
            count += param_size(&entry) ? copies_of(spec, role) : 0;
        }
    }
    return count;
}

double count_parameters(const model_spec *spec, bool active)
{
    double total = 0;
    for (tensor_role role = 0; role < ROLE_COUNT; role++) {
        const int64_t copies =
            active && is_of_experts(role) ? spec->moe.top_k : copies_of(spec, role);
        const int64_t layers = is_in_block(role) ? spec->layers : 1;
        for (int64_t layer = 0; role != ROLE_SELECTION_BIAS && layer < layers; layer++) {
            const param_info entry = entry_at(spec, role, layer);
            total += (double)entry.rows * (double)entry.cols * (double)copies;
        }
    }
    return total;
}
