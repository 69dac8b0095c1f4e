/* Tests NCCL with one rank, which sends itself messages of uneven sizes and runs each collective,
 * between other work on the compute stream. */
#include "comm/nccl_loader.h"
#include "gpu_tests.h"

enum { COUNT = 300001, ROUNDS = 150, TIMEOUT = 60 };

static const size_t FEW = 7 * sizeof(float), REST = (COUNT - 7) * sizeof(float);

static bool rotate_by_messages(transport *link, float *a, float *b, moiety_error *why)
{
    const message messages[] = {{0, true, b + COUNT - 7, FEW},
                                {0, false, a, FEW},
                                {0, false, a + 7, REST},
                                {0, true, b, REST}};
    return link->exchange(link, messages, COUNT_OF(messages), TIMEOUT, why);
}

/* The two groups write different parts of `b`. A sum over one rank changes nothing. */
static bool rotate_by_collectives(transport *link, subgroup *groups[2], float *a, float *b,
                                  moiety_error *why)
{
    const range few = {0, 7}, at_end = {COUNT - 7, 7};
    const collective calls[] = {
        {ALL_TO_ALL, sizeof *a, .data = b, .send = a, .sent = &few, .received = &at_end},
        {ALL_GATHER, sizeof *a, .count = COUNT - 7, .data = b, .send = a + 7},
        {ALL_REDUCE, sizeof *a, .count = 7, .data = b + COUNT - 7},
        {REDUCE_SCATTER, sizeof(int64_t), .count = (COUNT - 7) / 2, .data = b}};
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(calls); i++) {
        ok = link->start(link, groups[i % 2], &calls[i], TIMEOUT, why);
        groups[i % 2]->started++;
    }
    for (int i = 0; ok && i < 2; i++)
        ok = link->wait(link, groups[i], groups[i]->started, TIMEOUT, why);
    return ok;
}

/* Each round moves the first 7 elements to the end and negates all, and the host never waits. */
static void rotate_through_nccl(trial *t, transport *link, float *a, float *b)
{
    moiety_error why = {""};
    subgroup *groups[2];
    bool ok = true;
    for (int i = 0; ok && i < 2; i++) {
        groups[i] = link->split(link, (group){0, 1, 1}, 1, 1, TIMEOUT, &why);
        ok = groups[i];
        if (ok) *groups[i] = (subgroup){.members = {0, 1, 1}};
    }
    for (int round = 0; ok && round < ROUNDS; round++) {
        ok = round % 2 ? rotate_by_collectives(link, groups, a, b, &why)
                       : rotate_by_messages(link, a, b, &why);
        t->dev->ops->scale(t->dev, tensor_at(a, 1, COUNT), tensor_at(b, 1, COUNT), round ? -1 : 1,
                           NO_TENSOR);
    }
    expect(t, why.message, ok);
}

void test_one_rank(trial *t)
{
    start_case(t, "messages and collectives");
    moiety_error why;
    nccl_unique_id id;
    const nccl_library *nccl = nccl_load(&why);
    transport *link = nccl && nccl->get_unique_id(&id, &why)
                          ? nccl->join(&id, 0, 1, (gpu_device *)t->dev, TIMEOUT, &why)
                          : NULL;
    device_buffer block;
    const size_t bytes = COUNT * sizeof(float);
    const bool started = link && !device_buffer_allocate(&block, t->dev, 2 * bytes, &why);
    expect(t, why.message, started);
    if (!started) return;

    const tensor x = normal(t, 1, COUNT, 1), y = blank(t, 1, COUNT);
    t->dev->memory->upload(t->dev, block.memory, x.data, bytes);
    rotate_through_nccl(t, link, block.memory, (float *)block.memory + COUNT);
    t->dev->memory->download(t->dev, y.data, block.memory, bytes);
    double *want = doubles(t, COUNT);
    for (int i = 0; i < COUNT; i++) want[i] = -x.data[(i + 7 * ROUNDS) % COUNT];
    expect_close(t, "the rotated values", y, want, 0);
    expect(t, why.message, link->exchange(link, NULL, 0, TIMEOUT, &why));
    link->close(link);
    device_buffer_free(&block);
}
