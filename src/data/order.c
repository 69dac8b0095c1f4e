/* Splitting a corpus into sequences, and the order in which training reads them. */
#include "data/order.h"

static int64_t inputs_of(example e, int64_t length)
{
    return clamp_i64(e.ids.count - 1, 0, length);
}

static int64_t targets_of(example e, int64_t length)
{
    return clamp_i64(inputs_of(e, length) + 1 - e.prompt, 0, inputs_of(e, length));
}

int64_t drop_examples_without_target(corpus *c, int64_t length)
{
    const int64_t all = c->example_count;
    c->example_count = 0;
    for (int64_t i = 0; i < all; i++) {
        if (targets_of(c->examples[i], length)) c->examples[c->example_count++] = c->examples[i];
    }
    return all - c->example_count;
}

sequence_order order_of(const corpus *c, int64_t length, bool tail)
{
    const int64_t inputs = max_i64(c->stream.length - 1, 0);
    const int64_t packed = inputs / length + (tail && inputs % length);
    return (sequence_order){.corpus = c,
                            .length = length,
                            .packed = packed,
                            .count = packed + c->example_count + c->images.count};
}

sequence_order order_shuffled(sequence_order order, uint64_t seed)
{
    order.shuffle = true;
    order.key = random_key_for(seed, "data order");
    return order;
}

typedef struct {
    const token_stream *ids;
    range inputs;
    int64_t targets; /* how many of the last inputs have a target */
    bool truncated;
} sequence;

static int64_t index_at(const sequence_order *order, int64_t position)
{
    if (!order->shuffle) return position % order->count;
    return (int64_t)random_permute(order->key, (uint64_t)(position / order->count),
                                   (uint64_t)(position % order->count), (uint64_t)order->count);
}

static sequence sequence_at(const sequence_order *order, int64_t position)
{
    const corpus *c = order->corpus;
    if (c->images.count) return (sequence){.inputs = {0, order->length}, .targets = 1};
    const int64_t number = index_at(order, position);
    if (number < order->packed) {
        const int64_t first = number * order->length;
        const int64_t length = min_i64(order->length, c->stream.length - 1 - first);
        return (sequence){.ids = &c->stream, .inputs = {first, length}, .targets = length};
    }
    const example e = c->examples[number - order->packed];
    const int64_t length = inputs_of(e, order->length);
    return (sequence){.ids = &c->example_ids,
                      .inputs = {e.ids.begin, length},
                      .targets = targets_of(e, length),
                      .truncated = e.ids.count - 1 > length};
}

static void add_image(const sequence_order *order, mapped_reader *reader, int64_t position,
                      batch *b)
{
    const image_set *images = &order->corpus->images;
    const int64_t number = index_at(order, position), row = b->tokens;
    int32_t *ids = batch_add(b, order->length);
    for (int64_t i = 0; i < order->length; i++) ids[i] = (int32_t)(row + i);
    *batch_score(b, 1) = images->labels[number];
    if (b->patches)
        images_cut(images, reader, number, b->patches + row * patch_size(&images->form));
}

moiety_status order_fill(const sequence_order *order, range positions, batch *b, moiety_error *err)
{
    mapped_reader reader = {0};
    batch_clear(b, 0);
    b->first = positions.begin;
    for (int64_t at = positions.begin; at < range_end(positions); at++) {
        if (order->corpus->images.count) {
            add_image(order, &reader, at, b);
            continue;
        }
        const sequence s = sequence_at(order, at);
        stream_read(s.ids, &reader, s.inputs.begin, s.inputs.count, batch_add(b, s.inputs.count));
        stream_read(s.ids, &reader, range_end(s.inputs) + 1 - s.targets, s.targets,
                    batch_score(b, s.targets));
    }
    return mapped_reader_close(&reader, err);
}

order_counts order_size(const sequence_order *order, range positions)
{
    order_counts size = {0};
    for (int64_t at = positions.begin; at < range_end(positions); at++) {
        const sequence s = sequence_at(order, at);
        size.tokens += s.inputs.count;
        size.targets += s.targets;
        size.cut += s.truncated;
        size.longest = max_i64(size.longest, s.inputs.count);
    }
    return size;
}
