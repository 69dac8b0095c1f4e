/* The output head and its cross-entropy. C tokens in a chunk, V ids, D model width. */
#include "layers/loss.h"

/* Each chunk goes through the whole head three times, so it should not be small; its logits should
 * not be large. On a CPU its size changes no bit, unless the head has a bias. On a GPU it does, and
 * so follows from the model. */
static int64_t chunk_tokens(const context *cx, int64_t vocab)
{
    enum { LOGITS = 16 << 20, FEWEST_TOKENS = 128, MAX_TOKENS = 1024, TIMES_ON_A_GPU = 16 };
    const int64_t times = cx->mode.gpu ? TIMES_ON_A_GPU : 1;
    return clamp_i64(times * LOGITS / vocab, FEWEST_TOKENS, times * MAX_TOKENS);
}

void loss_forward(const context *cx, matrices head, bool trainable, scored_rows rows, float scale,
                  row_scores scores, tensor dx)
{
    const int64_t vocab = head.weights->value.rows;
    const int64_t chunk = chunk_tokens(cx, vocab);
    const size_t mark = cx->work->used;
    const tensor room = alloc_gemm_activation(cx, cx->work, min_i64(chunk, rows.count), vocab);
    grad_chunking carry = WHOLE_GRADIENT;
    if (dx.data && trainable && rows.count > chunk)
        carry.partial = alloc_tensor(cx->work, vocab, dx.cols);

    const int64_t chunks = ceil_div(rows.count, chunk);
    for (int64_t i = 0; i < chunks; i++) {
        const int64_t first = rows.count * i / chunks,
                      count = rows.count * (i + 1) / chunks - first;
        const indexed_rows inputs = rows.x.index ? (indexed_rows){rows.x.from, rows.x.index + first}
                                                 : all_rows(tensor_rows(rows.x.from, first, count));
        const tensor logits = tensor_rows(room, 0, count);
        profile_section(cx->dev, SECTION_HEAD);
        COMPUTE(cx, linear, logits, inputs, head, NO_TENSOR); /* [C,V] */
        profile_section(cx->dev, SECTION_LOSS);
        COMPUTE(cx, cross_entropy, scores.losses + first, scores.hits ? scores.hits + first : NULL,
                logits, rows.targets + first, scale);
        if (!dx.data) continue;

        carry.resume = i > 0;
        carry.hold = i + 1 < chunks;
        profile_section(cx->dev, SECTION_HEAD);
        COMPUTE(cx, linear_backward, tensor_rows(dx, first, count), all_rows(logits), head);
        if (trainable) COMPUTE(cx, linear_gradient, head, all_rows(logits), inputs, carry);
        if (head.biases) COMPUTE(cx, bias_gradient, head, all_rows(logits));
    }
    cx->work->used = mark;
}
