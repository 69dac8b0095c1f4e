/* Times greedy completions for a file's records, for bench/generate_batch.py. It prints a line of
 * token ids for each completion, and then the seconds that all took once the model was loaded.
 *
 *     records_timer MODEL FILE TOKENS BATCH THREADS PRECISION */
#include "timer.h"

static bool print_ids(void *user, const moiety_completion *completion)
{
    (void)user;
    for (size_t i = 0; i < completion->id_count; i++) printf("%d ", completion->ids[i]);
    putchar('\n');
    return true;
}

int main(int argc, char **argv)
{
    if (argc != 7) return EXIT_FAILURE;
    const moiety_sampling greedy = {.max_tokens = strtol(argv[3], NULL, 10)};
    moiety_model *model;
    check(moiety_model_load(&model, argv[1], (int)strtol(argv[5], NULL, 10), &err));
    check(moiety_model_set_precision(model, argv[6], &err));
    const double started = seconds();
    check(moiety_model_generate_records(model, (const char *const *)&argv[2], 1,
                                        &(moiety_data_options){0}, &greedy,
                                        strtol(argv[4], NULL, 10), print_ids, &err));
    printf("%f\n", seconds() - started);
    moiety_model_free(model);
    return EXIT_SUCCESS;
}
