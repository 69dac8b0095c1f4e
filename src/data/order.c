/* Cutting a stream into sequences, and the order in which they are taken. */
#include "data/order.h"

#include "base/integer.h"

sequence_order order_for_training(const token_stream *stream, int64_t length, bool shuffle,
                                  uint64_t seed)
{
    return (sequence_order){stream, length, max_i64(stream->length - 1, 0) / length, shuffle,
                            random_key_for(seed, "data order")};
}

sequence_order order_for_measuring(const token_stream *stream, int64_t length)
{
    return (sequence_order){.stream = stream,
                            .length = length,
                            .count = ceil_div(max_i64(stream->length - 1, 0), length)};
}

void order_fill(const sequence_order *order, int64_t position, int64_t count, batch *b)
{
    batch_clear(b, 0);
    for (int64_t at = position; at < position + count; at++) {
        uint64_t sequence = (uint64_t)(at % order->count);
        if (order->shuffle)
            sequence = random_permute(order->key, (uint64_t)(at / order->count), sequence,
                                      (uint64_t)order->count);
        const int64_t first = (int64_t)sequence * order->length;
        const int64_t length = min_i64(order->length, order->stream->length - 1 - first);
        const int64_t row = batch_add(b, length);
        stream_read(order->stream, first, length, b->ids + row);
        stream_read(order->stream, first + 1, length, b->targets + row);
    }
}
