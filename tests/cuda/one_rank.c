/* Tests NCCL with one rank, which sends itself messages of uneven sizes between other work on the
 * stream. */
#include "comm/nccl_loader.h"
#include "gpu_tests.h"

enum { COUNT = 300001, ROUNDS = 150, TIMEOUT = 60 };

/* Each round moves the first 7 elements to the end and negates all, and the host never waits. */
static void rotate_through_nccl(trial *t, transport *link, float *a, float *b)
{
    moiety_error why = {""};
    for (int round = 0; round < ROUNDS && !*why.message; round++) {
        const size_t few = 7 * sizeof *a, rest = COUNT * sizeof *a - few;
        const message messages[] = {{0, true, b + COUNT - 7, few},
                                    {0, false, a, few},
                                    {0, false, a + 7, rest},
                                    {0, true, b, rest}};
        expect(t, why.message, link->exchange(link, messages, COUNT_OF(messages), TIMEOUT, &why));
        t->dev->ops->scale(t->dev, tensor_at(a, 1, COUNT), tensor_at(b, 1, COUNT), round ? -1 : 1,
                           NO_TENSOR);
    }
}

void test_one_rank(trial *t)
{
    start_case(t, "messages to itself");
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
