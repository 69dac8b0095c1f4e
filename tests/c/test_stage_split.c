/* Tests the split of layers among pipeline stages against a search of all splits. */
#include "model/stage_split.h"
#include "unit.h"

typedef struct {
    int64_t layers, width, heads, kv_heads, head_dim, top_k, expert_hidden, dense_hidden, vocab,
        length;
    uint64_t dense_layers; /* a bit for each */
} sizes;

static stage_split split_of(sizes s, int stages)
{
    param_table params = {
        .spec = {.family = family_named("qwen3_moe"),
                 .vocab = s.vocab,
                 .width = s.width,
                 .layers = s.layers,
                 .mixers[LAYER_FULL].attention = {s.heads, s.kv_heads, s.head_dim, .scale = 1},
                 .moe = {2 * s.top_k, {s.top_k, {.scale = 1}}, {.hidden = s.expert_hidden}},
                 .dense_mlp.expert.hidden = s.dense_hidden},
        .sequence_length = s.length};
    for (int64_t i = 0; i < s.layers; i++) params.spec.is_dense[i] = s.dense_layers >> i & 1;
    return split_layers(&params, stages);
}

static int64_t multiply_adds(sizes s, range layers)
{
    int64_t count = range_end(layers) == s.layers ? s.width * s.vocab : 0;
    for (int64_t i = layers.begin; i < range_end(layers); i++) {
        count += 2 * s.width * (s.heads + s.kv_heads) * s.head_dim;
        count += s.heads * s.head_dim * s.length;
        count +=
            3 * s.width * (s.dense_layers >> i & 1 ? s.dense_hidden : s.top_k * s.expert_hidden);
    }
    return count;
}

/* Returns the slowest stage's multiply-adds in the best split of the layers from `first` on. */
static int64_t best_of_all_splits(sizes s, int64_t first, int stages)
{
    if (stages == 1) return multiply_adds(s, (range){first, s.layers - first});
    int64_t best = INT64_MAX;
    for (int64_t count = 1; first + count + stages - 1 <= s.layers; count++)
        best = min_i64(best, max_i64(multiply_adds(s, (range){first, count}),
                                     best_of_all_splits(s, first + count, stages - 1)));
    return best;
}

static void assert_is_best(sizes s, int stages)
{
    const stage_split split = split_of(s, stages);
    int64_t next = 0, slowest = 0;
    for (int stage = 0; stage < stages; stage++) {
        const range layers = layers_of_stage(&split, stage);
        assert_true(layers.begin == next && layers.count >= 1);
        for (; next < range_end(layers); next++)
            assert_int_equal(stage_of_layer(&split, next), stage);
        slowest = max_i64(slowest, multiply_adds(s, layers));
    }
    assert_int_equal(next, s.layers);
    assert_int_equal(slowest, best_of_all_splits(s, 0, stages));
}

TEST(no_split_has_a_faster_slowest_stage)
{
    for (int64_t i = 0; i < 400; i++) {
        const sizes s = {.layers = 1 + i % 11,
                         .width = 16,
                         .heads = 4,
                         .kv_heads = 2,
                         .head_dim = 4,
                         .top_k = 2,
                         .expert_hidden = 12,
                         .dense_hidden = 1 + i * 37 % 150,
                         .vocab = 1 + i * i % 997,
                         .length = 1 + i * 13 % 200,
                         .dense_layers = i % 3 ? (uint64_t)i * 2654435761 >> 8 : 0};
        for (int stages = 1; stages <= s.layers; stages++) assert_is_best(s, stages);
    }
}

static void assert_layer_counts(sizes s, const int64_t expected[4])
{
    const stage_split split = split_of(s, 4);
    for (int stage = 0; stage < 4; stage++)
        assert_int_equal(layers_of_stage(&split, stage).count, expected[stage]);
}

static const sizes qwen3_30b = {48, 2048, 32, 4, 128, 8, 768, .vocab = 151936, .length = 4096};

TEST(the_last_stage_of_qwen3_30b_gives_up_layers_for_the_head)
{
    assert_layer_counts(qwen3_30b, (int64_t[]){13, 13, 13, 9});
}

TEST(the_other_stages_stay_even_when_the_head_is_the_slowest)
{
    sizes s = qwen3_30b;
    s.layers = 8;
    assert_layer_counts(s, (int64_t[]){2, 2, 3, 1});
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_split_has_a_faster_slowest_stage),
        cmocka_unit_test(the_last_stage_of_qwen3_30b_gives_up_layers_for_the_head),
        cmocka_unit_test(the_other_stages_stay_even_when_the_head_is_the_slowest),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
