/* Prints the tokens per second of greedy generation after the first token, for bench/generate.py.
 *
 *     generate_timer MODEL TOKENS THREADS */
#include "timer.h"

typedef struct {
    int64_t tokens;
    double first, last;
} stopwatch;

static bool count_token(void *user, int32_t id, const char *text, size_t size)
{
    (void)id, (void)text, (void)size;
    stopwatch *watch = user;
    watch->last = seconds();
    if (watch->tokens++ == 0) watch->first = watch->last;
    return true;
}

int main(int argc, char **argv)
{
    if (argc != 4) return EXIT_FAILURE;
    const moiety_sampling greedy = {.max_tokens = strtol(argv[2], NULL, 10)};
    moiety_model *model;
    stopwatch watch = {0};
    check(moiety_model_load(&model, argv[1], (int)strtol(argv[3], NULL, 10), &err));
    check(moiety_model_set_tokenizer(model, "bytes", &err));
    check(moiety_model_generate(model, "The", &greedy, count_token, &watch, &err));
    printf("%f\n", (double)(watch.tokens - 1) / (watch.last - watch.first));
    moiety_model_free(model);
    return EXIT_SUCCESS;
}
