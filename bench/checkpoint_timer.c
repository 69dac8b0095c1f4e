/* One rank's part in timing a save or a load, for bench/checkpoints.py.
 *
 *     checkpoint_timer RUN.yaml [key=value ...]
 *
 * A new run takes a step and is saved. With output.save_every=2 it goes on to step 4, and the waits
 * after steps 2 and 4 count. One that has a checkpoint is only opened. Each rank prints the seconds
 * that this took, its resident megabytes before and at the peak, and the seconds of step 2's wait.
 */
#include "timer.h"

#include <string.h>

static double megabytes(const char *field)
{
    char line[256] = "";
    FILE *status = fopen("/proc/self/status", "r");
    while (status && fgets(line, sizeof line, status) && strncmp(line, field, strlen(field)) != 0)
        continue;
    if (status) fclose(status);
    return strtod(line + strlen(field), NULL) * 1024 / 1e6;
}

typedef struct {
    double seconds, megabytes;
} mark;

static mark start(moiety_comm *world)
{
    FILE *peak = fopen("/proc/self/clear_refs", "w"); /* 5 forgets the peak so far */
    if (!peak || fputs("5", peak) < 0 || fclose(peak) != 0) abort();
    check(moiety_comm_agree(world, MOIETY_OK, &err));
    return (mark){seconds(), megabytes("VmRSS:")};
}

/* Seconds that a step takes beyond its own work. */
static double step_and_snapshot(moiety_trainer *trainer)
{
    const double started = seconds();
    check(moiety_trainer_step(trainer, &err));
    return seconds() - started -
           moiety_trainer_value(trainer, "tokens") / moiety_trainer_value(trainer, "tokens_per_s");
}

int main(int argc, char **argv)
{
    moiety_comm *world;
    moiety_run *run;
    moiety_trainer *trainer;
    check(moiety_comm_open(&world, &err));
    check(moiety_run_load(&run, argv[1], (const char *const *)argv + 2, (size_t)argc - 2, &err));
    mark before = start(world);
    double first = 0;
    check(moiety_trainer_open(&trainer, run, world, &err));
    if (!moiety_trainer_checkpoint(trainer)) {
        check(moiety_trainer_step(trainer, &err));
        before = start(world);
        if (strcmp(argv[argc - 1], "output.save_every=2") == 0) {
            first = step_and_snapshot(trainer);
            check(moiety_trainer_wait(trainer, &err));
            check(moiety_trainer_step(trainer, &err));
            const double later = step_and_snapshot(trainer);
            before.seconds = seconds() - later;
        } else {
            check(moiety_trainer_save(trainer, &err));
        }
    }
    printf("%f %f %f %f\n", seconds() - before.seconds, before.megabytes, megabytes("VmHWM:"),
           first);
    moiety_trainer_free(trainer);
    moiety_run_free(run);
    check(moiety_comm_close(world, &err));
    return EXIT_SUCCESS;
}
