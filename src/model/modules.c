/* Declares the parameters of all of a model's modules. */
#include "model/modules.h"

static param_scope scope_of(param_registry *registry, module_kind kind, int64_t layer)
{
    return (param_scope){.registry = registry, .module = {kind, (int32_t)layer}, .prefix = ""};
}

void model_declare(param_registry *registry, const model_spec *spec, model_modules *out)
{
    const task *t = task_of(spec);
    out->embedding = t->declare_embedding(scope_of(registry, MODULE_EMBEDDING, 0), spec);
    for (int64_t layer = 0; layer < spec->layers; layer++) {
        const block_spec layer_spec = t->block_at(spec, layer);
        const block b = block_declare(scope_of(registry, MODULE_BLOCK, layer), &layer_spec);
        if (layer >= out->layers.begin && layer < range_end(out->layers))
            out->blocks[layer - out->layers.begin] = b;
    }
    out->head = t->declare_head(scope_of(registry, MODULE_HEAD, 0), spec, &out->embedding);
}

static param_registry count(const model_spec *spec)
{
    param_registry registry = {0};
    model_declare(&registry, spec, &(model_modules){0});
    return registry;
}

double count_parameters(const model_spec *spec, bool active)
{
    const param_registry all = count(spec);
    const int64_t experts = active ? spec->moe.router.top_k : spec->moe.experts;
    return all.dense_elements + (double)experts * all.elements_per_expert;
}

int64_t count_tensors(const model_spec *spec)
{
    return count(spec).tensor_count;
}
