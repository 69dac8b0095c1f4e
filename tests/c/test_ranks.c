/* Tests of what two ranks do together that the command cannot be made to show. The Python tests
 * start it under each MPI. */
#include "unit.h"

#include "optim/optimizer.h"

#include <math.h>

static moiety_comm *world;
static device *dev;

static uint8_t marker(int64_t element)
{
    return (uint8_t)(1 + element % 251);
}

/* Each shard is longer than an int counts, and the array longer than an unsigned one does. */
TEST(counts_go_past_two_to_the_31)
{
    const int64_t size = ((int64_t)1 << 32) + (int64_t)3 * SUMS_BLOCK, gap = 1 << 27;
    const mesh m = {world, moiety_comm_rank(world), 2, 1, 1};
    const group both = mesh_dense_dp_group(&m, 0);
    const range mine = shard_of(size, both, m.rank), theirs = shard_of(size, both, 1 - m.rank);
    device_buffer block;
    assert_int_equal(device_buffer_allocate(&block, dev, (size_t)size, NULL), MOIETY_OK);
    uint8_t *whole = block.memory;
    for (int64_t i = range_end(mine) - 1; i >= mine.begin; i -= gap) whole[i] = marker(i);

    all_gather(&m, both, whole, whole + mine.begin, size, 1, "the test");
    assert_int_equal(comm_status(world, NULL), MOIETY_OK);
    assert_true(theirs.count > INT32_MAX);
    for (int64_t i = range_end(theirs) - 1; i >= theirs.begin; i -= gap)
        assert_true(whole[i] == marker(i) && whole[i - 1] == 0);
    device_buffer_free(&block);
}

static void add_gradient(const weight *w, double value)
{
    w->grad.sums[0] += llround(value / GRAD_UNIT);
}

/* Norms of 12 on the dense weights, 3 on rank 0's expert and 4 on rank 1's make 13 on both. */
static void check_clipping(int zero)
{
    const int rank = moiety_comm_rank(world);
    const model_spec spec = {.family = family_at(0),
                             .vocab = 8,
                             .width = 4,
                             .layers = 1,
                             .attention = {1, 1, 4},
                             .moe = {2, 1, 4}};
    const optimizer_settings sgd = {.kind = OPTIMIZER_SGD, .clip = 1};
    local_model net;
    zero_state s;
    optimizer o;
    assert_int_equal(local_model_init(&net, &spec, NULL, (mesh){world, rank, 1, 2, 1}, NULL),
                     MOIETY_OK);
    assert_int_equal(zero_init(&s, dev, &net, zero, (compute_mode){0}, NULL), MOIETY_OK);
    assert_int_equal(optimizer_init(&o, &sgd, &s, NULL), MOIETY_OK);
    const weight *dense = local_model_weight(&net, ROLE_QUERY, 0, 0);
    const weight *expert = local_model_weight(&net, ROLE_EXPERT_DOWN, 0, rank);
    add_gradient(dense, rank ? 7 : 5);
    add_gradient(expert, 3 + rank);

    assert_true(optimizer_update(&o, 1).grad_norm == 13);
    assert_true(fabs(dense->value.data[0] + 12.0 / 13) < 1e-6);
    assert_true(fabs(expert->value.data[0] + (3.0 + rank) / 13) < 1e-6);
    optimizer_free(&o);
    zero_free(&s);
    local_model_free(&net);
}

TEST(clipping_uses_the_norm_over_all_ranks)
{
    check_clipping(0);
    check_clipping(1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(counts_go_past_two_to_the_31),
        cmocka_unit_test(clipping_uses_the_norm_over_all_ranks),
    };
    if (moiety_comm_open(&world, NULL) || moiety_comm_size(world) != 2) return 2;
    if (cpu_open(&dev, 1, NULL, NULL) || cmocka_run_group_tests(tests, NULL, NULL))
        moiety_comm_abort(world, 1);
    device_close(dev);
    return moiety_comm_close(world, NULL) != MOIETY_OK;
}
