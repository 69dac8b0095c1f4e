/* What `train --profile` prints: where a step's time goes. */
#pragma once

#include "command.h"

/* Each part's seconds in the mean of `steps` steps, without the parts that took none. */
json_object *breakdown_of(const moiety_trainer *trainer, int64_t steps);

void print_breakdown(json_object *parts, int64_t steps);
