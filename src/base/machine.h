/* What this process may use of the machine, counting container and process limits. */
#pragma once

int machine_cores(void);

/* Bytes that can still be allocated and touched without swapping or being killed. */
double machine_free_memory(void);

/* Seconds on a clock that only goes forward. */
double machine_seconds(void);
