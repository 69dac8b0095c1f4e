/* Reads the keys of the routers that have group-limited routing. */
#include "config/router_keys.h"

/* For a key that the publishers' code reads and transformers does not. The family's default is what
 * both compute. */
static void require_default(key_reader *r, const model_spec *spec, const char *key)
{
    if (!key_applies(r, key)) return;
    json_object *only = json_object_object_get(r->defaults, key);
    REQUIRE(r, json_object_equal(key_value(r, key), only), key,
            ", which transformers ignores in %s, and moiety does not compute; use %s",
            spec->family->model_type, json_quote(only).text);
}

static void read_common_keys(key_reader *r, model_spec *spec)
{
    require_default(r, spec, "scoring_func");
    require_default(r, spec, "moe_layer_freq");
    spec->moe.router.scoring.scale = (float)key_number(r, "routed_scaling_factor", 1e-30);
}

static void check_groups(key_reader *r, const moe_spec *moe, int64_t min_size)
{
    const scoring *rule = &moe->router.scoring;
    const int64_t group_size = moe->experts / rule->groups;
    REQUIRE(r, moe->experts % rule->groups == 0 && group_size >= min_size, "n_group",
            ", which does not split %lld experts into equal groups of %lld or more; change either "
            "number",
            (long long)moe->experts, (long long)min_size);
    REQUIRE(r, moe->router.top_k <= rule->top_groups * group_size, "num_experts_per_tok",
            ", more than the experts in topk_group groups; use 1 to %lld",
            (long long)(rule->top_groups * group_size));
}

void read_deepseek_router(key_reader *r, model_spec *spec)
{
    scoring *rule = &spec->moe.router.scoring;
    spec->moe.router.has_selection_bias = rule->sigmoid = true;
    read_common_keys(r, spec);
    require_default(r, spec, "topk_method");
    rule->groups = key_integer_or(r, "n_group", 1, MAX_EXPERTS, 1);
    rule->top_groups = key_integer_or(r, "topk_group", 1, rule->groups, 1);
    check_groups(r, &spec->moe, 2);
}

void read_scaled_softmax_router(key_reader *r, model_spec *spec)
{
    scoring *rule = &spec->moe.router.scoring;
    read_common_keys(r, spec);
    require_default(r, spec, "norm_topk_prob");
    const json_object *method = key_value(r, "topk_method");
    rule->groups_by_best = string_equals(method, "group_limited_greedy");
    REQUIRE(r, rule->groups_by_best || string_equals(method, "greedy"), "topk_method",
            "; use greedy or group_limited_greedy");
    if (!rule->groups_by_best) return;
    rule->groups = key_integer(r, "n_group", 1, MAX_EXPERTS);
    rule->top_groups = key_integer(r, "topk_group", 1, rule->groups);
    check_groups(r, &spec->moe, 1);
    /* The best groups of one expert hold the best experts, so they limit nothing. */
    if (rule->groups == spec->moe.experts) rule->groups = rule->top_groups = 1;
}
