/* Signals that ask a training run to save and end. */
#pragma once

/* From now on SIGUSR1, SIGTERM and SIGINT are only noted, and a second SIGINT ends the process. */
void signals_watch(void);

/* Has the first of them acknowledged on stderr, since a step can be long. */
void signals_acknowledge(void);

/* The name of the first that came, or NULL. */
const char *signal_received(void);
