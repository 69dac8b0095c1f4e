/* A model as one rank sees it. */
#include "model/local_model.h"

#include "model/stage_split.h"

#include <stdlib.h>

static int64_t first_trainable_layer(const param_table *params)
{
    int64_t first = params->spec.layers;
    for (const param_info *p = params->entries; p < params->entries + params->count; p++) {
        const module_id module = p->decl->module;
        if (param_is_trainable(p) && module.kind != MODULE_HEAD)
            first = min_i64(first, module.kind == MODULE_BLOCK ? module.layer : -1);
    }
    return first;
}

moiety_status local_model_init(local_model *model, const param_table *params, mesh m,
                               moiety_error *err)
{
    const stage_split split = split_layers(params, m.pp);
    *model = (local_model){.params = params,
                           .mesh = m,
                           .layers = layers_of_stage(&split, mesh_stage(&m)),
                           .weights = calloc((size_t)params->count, sizeof *model->weights),
                           .first_trainable_layer = first_trainable_layer(params)};
    if (!model->weights) return FAIL_MEMORY(err);
    for (int64_t i = 0; i < params->count; i++) {
        const param_info *p = &params->entries[i];
        model->weights[i].value = tensor_of(NULL, p->type, p->rows, p->cols);
    }
    return MOIETY_OK;
}

void local_model_free(local_model *model)
{
    free(model->weights);
    *model = (local_model){0};
}
