/* How a layer declares its parameters: their names, shapes, initializers and optimizer groups.
 *
 * Each layer has a `declare` function, which returns pointers to its weights. The model calls those
 * functions first to build its parameter table, when the pointers are NULL, and again to bind the
 * layers to their weights. Sharding, initializing, saving, loading and `plan` follow from the
 * table. */
#pragma once

#include "base/range.h"
#include "compute/operations.h"

/* The model's top-level modules, which are the units that ZeRO gathers and pipeline stages hold. */
typedef enum { MODULE_EMBEDDING, MODULE_BLOCK, MODULE_HEAD } module_kind;

typedef struct {
    module_kind kind;
    int32_t layer; /* of a block */
} module_id;

typedef enum {
    GROUP_DECAY,    /* matrices */
    GROUP_NO_DECAY, /* norm gains and biases */
    GROUP_BUFFER,   /* saved with the weights, but has no gradient */
} optimizer_group;

typedef struct {
    enum { INIT_ZEROS, INIT_ONES, INIT_NORMAL, INIT_LOG_OF_UNIFORM } kind;
    double stddev;
    /* Rows to multiply by `row_factor` afterwards, such as the padding token's embedding by 0. */
    range scaled_rows;
    double row_factor;
    double low, high; /* of the uniform number */
} initializer;

/* How a model's matrices are initialized. */
typedef struct {
    double stddev;        /* of every matrix, as in transformers */
    bool by_fan_in;       /* instead, the deviation follows from the shape, as in xFormers */
    double deepnorm_gain; /* with `by_fan_in`: DeepNorm's beta, or 0 */
} init_scheme;

/* What a linear layer's matrices are part of. LoRA's targets are chosen by it. */
typedef enum {
    PROJECTION_NONE, /* not a matrix that can have an adapter */
    PROJECTION_ATTENTION,
    PROJECTION_MLP, /* of a dense layer or a shared expert */
    PROJECTION_EXPERTS,
    PROJECTION_ROUTER,
    PROJECTION_SHARED_GATE, /* the sigmoid gate of a shared expert */
} projection_kind;

/* A LoRA adapter, which adds alpha / rank * B A to one or more consecutive parts of a declaration.
 * Those parts share A, and each has its own B. */
typedef struct {
    int first_part, parts;
    int64_t rank;
    double alpha;
    int64_t a, b; /* the first entries of A and of B in the parameter table */
} lora_pair;

typedef enum { FACTOR_NONE, FACTOR_A, FACTOR_B } lora_factor;

enum { MAX_FUSED = 4 };

/* Describes a matrix that joins several projections, which Muon orthogonalizes separately. It has
 * rows[0] rows of the first, then rows[1] of the second, and so on, and that pattern repeats to its
 * end. All zeros means a single projection. */
typedef struct {
    int64_t rows[MAX_FUSED];
} fused_rows;

/* One declaration: up to MAX_PARTS tensors that one operation takes together, such as the query,
 * key and value projections. Routed experts have that many tensors each. */
typedef struct {
    const char *names[MAX_PARTS]; /* as transformers' modules have them, such as "q_proj" */
    const char *suffix;           /* ".weight", ".bias" or "" */
    /* For routed experts, the name of the [experts, outputs, inputs] tensor that stacks all parts
     * of all experts, and the suffix of that name. */
    const char *stacked_name, *stacked_suffix;
    int64_t outputs[MAX_PARTS];
    int64_t inputs;      /* 0 for a vector */
    int64_t conv_kernel; /* if set, the matrix is stored as [outputs, channels, kernel, kernel] */
    bool is_depthwise;   /* the matrix is stored as [outputs, 1, inputs] */
    fused_rows fused;    /* of the first part */
    initializer init;
    optimizer_group group;
    bool is_selection_bias; /* a buffer that `router.balance: bias` updates */
    bool reads_any_dtype;   /* its operation widens 16-bit values itself; others need fp32 */

    /* declare_param fills in the rest. */
    int parts;
    module_id module;
    const char *prefix;
    int64_t experts; /* 0 outside routed experts */
    range tensors;   /* its entries in the parameter table, ordered by expert and then part */
    projection_kind projection;

    /* model/lora.h adds adapters to a finished table. A matrix then lists its adapters, and each
     * factor of those has a declaration of its own, which refers back to the matrix's. */
    lora_pair pairs[MAX_PARTS];
    int pair_count;
    lora_factor factor;
    int64_t adapted_decl;
    int adapted_pair;
} param_decl;

/* Collects a model's declarations. A zeroed registry only counts them. */
typedef struct {
    param_decl *decls;     /* NULL, or room for all declarations */
    const weight *weights; /* NULL, or one for each tensor of the parameter table */
    const param_decl
        *table_decls; /* with `weights`: the table's declarations, for their adapters */
    int64_t first_local_expert;
    int64_t decl_count, tensor_count;
    double dense_elements, elements_per_expert; /* without buffers */
} param_registry;

/* Where in the model a layer declares its parameters. */
typedef struct {
    param_registry *registry;
    module_id module;
    const char *prefix; /* of the names within the module, such as "self_attn." */
    init_scheme init;
    int64_t experts; /* if set, each of that many routed experts has the parameters */
    projection_kind projection;
} param_scope;

static inline param_scope scope_named(param_scope scope, const char *prefix)
{
    scope.prefix = prefix;
    return scope;
}

/* Returns the declaration's weights as [parts], or for routed experts as [local experts][parts].
 * Returns NULL if the registry has no weights. */
const weight *declare_param(param_scope scope, param_decl decl);

/* Returns the bound weights of a declaration that has `parts` parts and starts at this entry. */
const weight *bound_weights(param_scope scope, int64_t first_entry, int parts);

/* Declares a vector with no weight decay, which starts as zeros or as ones. */
const weight *declare_vector(param_scope scope, const char *name, const char *suffix, int64_t size,
                             bool starts_as_ones);

/* Returns the scheme's initializer for a matrix of this shape. */
initializer matrix_initializer(init_scheme scheme, int64_t outputs, int64_t inputs);
