/* A model as the layers see it. */
#include "model/network.h"

#include <stdlib.h>

moiety_status network_init(network *net, const model_spec *spec, moiety_error *err)
{
    *net = (network){0};
    const moiety_status status = catalog_init(&net->catalog, spec, err);
    if (status) return status;
    net->weights = calloc((size_t)net->catalog.count, sizeof *net->weights);
    if (!net->weights) return FAIL_MEMORY(err);
    for (int64_t i = 0; i < net->catalog.count; i++)
        net->weights[i].value =
            tensor_at(NULL, net->catalog.entries[i].rows, net->catalog.entries[i].cols);
    return MOIETY_OK;
}

void network_free(network *net)
{
    catalog_free(&net->catalog);
    free(net->weights);
    *net = (network){0};
}

void network_bind(network *net, const store *values)
{
    for (int64_t i = 0; i < net->catalog.count; i++)
        net->weights[i].value.data = values->slices[i].data;
}
