/* Copies a run's state halfway through training, serializes it, and trains the copy to the end.
 *
 *     cc copies.c -o copies -lmoiety
 *     mpiexec -n 4 ./copies run.yaml heldout.txt output.dir=runs/copy
 *
 * The original run continues in its own output.dir. The copy is trained in a single process, in the
 * output.dir from the command line, and ends with bit-identical weights. */
#include <moiety/moiety.h>
#include <stdio.h>
#include <stdlib.h>

static moiety_error err;

static void check(moiety_status status)
{
    if (status == MOIETY_OK) return;
    fprintf(stderr, "%s\n", err.message);
    exit(EXIT_FAILURE);
}

static void train_until(moiety_trainer *trainer, double step)
{
    while (moiety_trainer_value(trainer, "step") < step) check(moiety_trainer_step(trainer, &err));
}

static void finish(const char *name, moiety_trainer *trainer, bool prints)
{
    train_until(trainer, moiety_trainer_value(trainer, "last_step"));
    if (prints) printf("%s ends with loss %.9f\n", name, moiety_trainer_value(trainer, "loss"));
    moiety_trainer_free(trainer);
}

/* This function needs no other rank, so it could also run in another program on another machine. */
static void evaluate_and_resume(const void *bytes, size_t size, const char *run_file,
                                const char *data, const char *output)
{
    moiety_model *model, *copy;
    check(moiety_model_deserialize(&model, bytes, size, 0, &err));
    check(moiety_model_copy(&copy, model, &err));
    moiety_model_free(model);

    moiety_evaluation result;
    check(moiety_model_evaluate(copy, &data, 1, NULL, 0, NULL, NULL, &result, &err));
    printf("halfway, the copy has validation loss %.9f\n", result.loss);

    moiety_run *run;
    moiety_trainer *trainer;
    const char *overrides[] = {output, "parallel={ep: 1, pp: 1}"};
    check(moiety_run_load(&run, run_file, overrides, 2, &err));
    check(moiety_trainer_open_from(&trainer, run, copy, NULL, &err));
    moiety_model_free(copy);
    finish("the copy", trainer, true);
    moiety_run_free(run);
}

int main(int argc, char **argv)
{
    if (argc != 4) {
        fputs("usage: copies RUN.yaml DATA output.dir=FOLDER\n", stderr);
        return EXIT_FAILURE;
    }
    moiety_comm *world;
    moiety_run *run;
    moiety_trainer *trainer;
    check(moiety_comm_open(&world, &err));
    check(moiety_comm_agree(world, moiety_run_load(&run, argv[1], NULL, 0, &err), &err));
    check(moiety_trainer_open(&trainer, run, world, &err));
    train_until(trainer, moiety_trainer_value(trainer, "last_step") / 2);

    moiety_model *gathered; /* This is NULL on all ranks but rank 0. */
    check(moiety_trainer_collect(&gathered, trainer, MOIETY_WEIGHTS_AND_OPTIMIZER, 0, &err));
    finish("the run", trainer, moiety_comm_rank(world) == 0);
    moiety_run_free(run);
    check(moiety_comm_close(world, &err));
    if (!gathered) return EXIT_SUCCESS;

    void *bytes;
    size_t size;
    check(moiety_model_serialize(gathered, &bytes, &size, &err));
    moiety_model_free(gathered);
    evaluate_and_resume(bytes, size, argv[1], argv[2], argv[3]);
    free(bytes);
    return EXIT_SUCCESS;
}
