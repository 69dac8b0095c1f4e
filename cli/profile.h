/* Reports how the step time divides among the profile's sections, for `train --profile`. */
#pragma once

#include "command.h"

/* Returns an object with each section's mean seconds per step, over `steps` steps. Sections that
 * took no time are left out. */
json_object *profile_to_json(const moiety_trainer *trainer, int64_t steps);

/* Prints the result of profile_to_json as a table. */
void print_profile(json_object *sections, int64_t steps);
