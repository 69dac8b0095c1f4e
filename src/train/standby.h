/* Saves that outlive the job, for a launcher that kills its ranks sooner than they can write.
 *
 * Before a save, each rank forks, which gives a child its state at no cost. The child only waits,
 * and is ended when the rank has done its part. If the rank is interrupted and then killed, the
 * children save in the ordinary way, but with files for their messages. They share the folder's
 * lock, so no other job comes between. */
#pragma once

#include "train/trainer.h"

#include <sys/types.h>

typedef struct {
    pid_t child; /* 0: there is none */
    int pipe;    /* whose closing tells the child that the rank is gone */
} standby;

/* Collective. There is no child unless the trainer's saves are protected, or if forking fails. */
standby standby_start(moiety_trainer *t);
void standby_end(standby s);

void standby_free(moiety_trainer *t);
