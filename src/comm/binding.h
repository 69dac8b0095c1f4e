/* Undoing Open MPI's default core binding, which suits only single-threaded programs. */
#pragma once

/* In a job of one or two ranks, Open MPI binds each rank to a single core. If the user did not ask
 * for that and it leaves cores idle, this function gives the launcher's affinity mask to the
 * calling thread and the threads that it starts later. */
void undo_default_binding(void);
