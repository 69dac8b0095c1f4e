/* Applies the sampling options, and describes a completion as JSON. */
#include "sampling_options.h"

bool asks_for_sampling(const sampling_options *opts)
{
    if (opts->temperature >= 0) return opts->temperature > 0;
    return opts->top_k > 0 || opts->top_p > 0 || opts->min_p > 0;
}

void override_sampling(moiety_sampling *s, const sampling_options *opts)
{
    if (opts->max_tokens >= 0) s->max_tokens = opts->max_tokens;
    if (opts->temperature >= 0) s->temperature = opts->temperature;
    if (opts->top_k >= 0) s->top_k = opts->top_k;
    if (opts->top_p >= 0) s->top_p = opts->top_p;
    if (opts->min_p >= 0) s->min_p = opts->min_p;
    if (opts->repetition_penalty >= 0) s->repetition_penalty = opts->repetition_penalty;
    if (opts->seed >= 0) s->seed = (uint64_t)opts->seed;
}

json_object *completion_as_json(const moiety_completion *c)
{
    static const char *const reasons[] = {[MOIETY_UNFINISHED] = "interrupted",
                                          [MOIETY_FINISHED_BY_EOS] = "stop",
                                          [MOIETY_FINISHED_BY_LENGTH] = "length"};
    json_object *ids = json_object_new_array();
    for (size_t i = 0; ids && i < c->id_count; i++)
        json_object_array_add(ids, json_object_new_int64(c->ids[i]));
    return JSON_OBJECT({"prompt", json_lossy_span((text_span){c->prompt, c->prompt_size})},
                       {"text", json_lossy_span((text_span){c->text, c->text_size})}, {"ids", ids},
                       {"finish_reason", json_object_new_string(reasons[c->finish])},
                       {"prompt_tokens", json_object_new_int64(c->prompt_tokens)});
}
