/* The signals that stop a run. SIGUSR1 lets it finish its step. The others may be followed by a
 * kill, and so interrupt the step. */
#pragma once

#include <moiety/moiety.h>

/* From now on they are only noted. A second Ctrl-C still ends the process at once. */
void signals_watch(void);

/* Names the trainer that they interrupt, or with NULL none. */
void signals_interrupt(moiety_trainer *trainer);

/* Has this process tell the user when the first one comes. */
void signals_acknowledge(void);

/* The name of the first that came, or NULL. */
const char *signal_received(void);
