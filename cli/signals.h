/* Handles the signals that stop a run. After SIGUSR1, the run finishes its current step. The other
 * signals interrupt the step, because SIGKILL may follow them. */
#pragma once

#include <moiety/moiety.h>

/* Installs handlers that record the first signal and do not terminate the process. A second Ctrl-C
 * still terminates it immediately. */
void signals_install_handlers(void);

/* Sets the trainer that a signal interrupts. Pass NULL to unset it. */
void signals_set_trainer(moiety_trainer *trainer);

/* Makes this process print a message when the first signal arrives. */
void signals_enable_message(void);

/* Returns the name of the first signal that arrived, or NULL if none has. */
const char *signal_received(void);
