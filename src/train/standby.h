/* Standby processes, which finish a save when the launcher kills the ranks before they are done.
 *
 * Before a save, each rank forks a standby, which gets a copy-on-write snapshot of the rank's
 * state. The standby only waits, and the rank kills it after doing its own part of the save. If the
 * ranks are interrupted and then killed, their standbys do the same save, and exchange their
 * messages through files. They inherit the lock on the output folder, so no other job can start
 * meanwhile. */
#pragma once

#include "train/trainer.h"

#include <sys/types.h>

typedef struct {
    pid_t child; /* 0 if there is no standby */
    int pipe;    /* the write end of a pipe; the child sees end-of-file when the rank dies */
} standby;

/* Collective: forks a standby if moiety_trainer_protect_saves was called. If the fork fails, the
 * save continues without a standby. */
standby standby_start(moiety_trainer *t);

/* Kills the standby, if there is one, and reaps it. */
void standby_stop(standby s);

/* Frees the shared memory that moiety_trainer_protect_saves mapped. */
void standby_free(moiety_trainer *t);
