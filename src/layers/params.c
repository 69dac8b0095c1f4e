/* Recording the parameters that layers declare. */
#include "layers/params.h"

#include <math.h>

const weight *bound_weights(param_scope scope, int64_t first_entry, int parts)
{
    const param_registry *r = scope.registry;
    return r->weights + first_entry + (scope.experts ? r->first_local_expert * parts : 0);
}

const weight *declare_param(param_scope scope, param_decl decl)
{
    param_registry *r = scope.registry;
    double elements = 0;
    for (decl.parts = 0; decl.parts < MAX_PARTS && decl.names[decl.parts]; decl.parts++)
        elements += (double)decl.outputs[decl.parts] * (double)max_i64(decl.inputs, 1);
    decl.module = scope.module;
    decl.prefix = scope.prefix;
    decl.experts = scope.experts;
    decl.tensors = (range){r->tensor_count, decl.parts * max_i64(decl.experts, 1)};

    if (r->decls) r->decls[r->decl_count] = decl;
    r->decl_count++;
    r->tensor_count += decl.tensors.count;
    if (decl.group != GROUP_BUFFER)
        *(decl.experts ? &r->elements_per_expert : &r->dense_elements) += elements;
    return r->weights ? bound_weights(scope, decl.tensors.begin, decl.parts) : NULL;
}

const weight *declare_vector(param_scope scope, const char *name, const char *suffix, int64_t size,
                             bool starts_as_ones)
{
    return declare_param(scope, (param_decl){.names = {name},
                                             .suffix = suffix,
                                             .outputs = {size},
                                             .init = {starts_as_ones ? INIT_ONES : INIT_ZEROS},
                                             .group = GROUP_NO_DECAY});
}

/* xFormers draws some matrices from a uniform distribution. These are normal, of equal variance. */
initializer matrix_initializer(init_scheme scheme, int64_t outputs, int64_t inputs)
{
    if (!scheme.by_fan_in) return (initializer){INIT_NORMAL, scheme.stddev};
    if (scheme.deepnorm_gain == 0)
        return (initializer){INIT_NORMAL, sqrt(1 / (3 * (double)inputs))};
    return (initializer){INIT_NORMAL,
                         scheme.deepnorm_gain * sqrt(2 / ((double)inputs + (double)outputs))};
}
