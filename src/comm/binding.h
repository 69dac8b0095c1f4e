/* Open MPI's default binding, which suits programs without threads. */
#pragma once

/* Open MPI ties each rank of a job of one or two to a single core. Unless the user asked for that,
 * and if it leaves cores idle, this lets the calling thread and its future threads run wherever the
 * launcher itself may. */
void undo_default_binding(void);
