/* Trains from a run file, in one process or under mpiexec. This file compiles as C and as C++.
 *
 *     cc train.c -o train $(pkg-config --cflags --libs moiety)
 *     ./train demo.yaml data.train=book.txt
 */
#include <moiety/moiety.h>
#include <stdio.h>
#include <stdlib.h>

static moiety_status train(const moiety_run *run, moiety_comm *world, moiety_error *err)
{
    moiety_trainer *trainer;
    moiety_status status = moiety_trainer_open(&trainer, run, world, err);
    while (!status && !moiety_trainer_done(trainer)) status = moiety_trainer_step(trainer, err);
    if (!status && moiety_comm_rank(world) == 0)
        printf("%d rank(s) saved %s\n", moiety_comm_size(world),
               moiety_trainer_checkpoint(trainer));
    moiety_trainer_free(trainer);
    return status;
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        fputs("usage: train RUN.yaml [key=value ...]\n", stderr);
        return EXIT_FAILURE;
    }
    moiety_error err;
    moiety_comm *world;
    moiety_run *run = NULL;
    moiety_status status = moiety_comm_open(&world, &err);
    if (!status) {
        const char *const *overrides = (const char *const *)argv + 2;
        status = moiety_run_load(&run, argv[1], overrides, (size_t)argc - 2, &err);
        status = moiety_comm_agree(world, status, &err);
    }
    if (!status) status = train(run, world, &err);
    moiety_run_free(run);
    if (!status) status = moiety_comm_close(world, &err);
    if (!status) return EXIT_SUCCESS;

    fprintf(stderr, "%s\n", err.message);
    moiety_comm_abort(world, EXIT_FAILURE);
    return EXIT_FAILURE;
}
