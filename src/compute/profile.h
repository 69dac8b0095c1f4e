/* Where the time goes. Code says what it is about to spend time on, and is charged until other code
 * does. */
#pragma once

#include "compute/device.h"

typedef enum {
    ON_EMBEDDING,
    ON_NORMS,
    ON_PROJECTIONS,
    ON_ATTENTION,
    ON_ROUTING,
    ON_EXPERTS_FORWARD,
    ON_EXPERTS_BACKWARD,
    ON_EXPERTS_GRADIENTS,
    ON_ACTIVATION,
    ON_HEAD,
    ON_LOSS,
    ON_SHARDS,
    ON_GRADIENT_NORM,
    ON_UPDATE,
    ON_WAITING,
    ON_VALIDATION, /* these two include all that is done within them */
    ON_SAVING,
    ON_THE_REST,
    ACTIVITY_COUNT,
} activity;

const char *activity_name(activity what);

struct profile {
    double seconds[ACTIVITY_COUNT];
    activity current;
    double since;
    const double *waited; /* a count of the seconds spent on messages, or NULL */
    double waited_before;
};

/* Charges nothing for the time since the last change. */
void profile_resume(profile *p);

/* Waits for the device's work so far. */
void profile_turn_to(device *dev, activity next);

/* Does nothing unless there is a device, and it has a profile. */
static inline void spend_on(device *dev, activity next)
{
    if (dev && dev->profile) profile_turn_to(dev, next);
}
