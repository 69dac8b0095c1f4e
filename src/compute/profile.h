/* Where the time goes. Code says what it is about to spend time on, and is charged until other code
 * does. */
#pragma once

#include "compute/device.h"

typedef enum {
    SECTION_EMBEDDING,
    SECTION_NORMS,
    SECTION_PROJECTIONS,
    SECTION_ATTENTION,
    SECTION_ROUTING,
    SECTION_EXPERTS_FORWARD,
    SECTION_EXPERTS_BACKWARD,
    SECTION_EXPERTS_GRADIENTS,
    SECTION_ACTIVATION,
    SECTION_HEAD,
    SECTION_LOSS,
    SECTION_ZERO,
    SECTION_GRADIENT_NORM,
    SECTION_UPDATE,
    SECTION_WAITING,
    SECTION_VALIDATION, /* these two include all that is done within them */
    SECTION_SAVING,
    SECTION_OTHER,
    SECTION_COUNT,
} section_id;

const char *section_name(section_id what);

struct profile {
    double seconds[SECTION_COUNT];
    section_id current;
    double since;
    const double *waited; /* a count of the seconds spent on messages, or NULL */
    double waited_before;
};

/* Charges nothing for the time since the last change. */
void profile_resume(profile *p);

/* Waits for the device's work so far. */
void profile_switch(device *dev, section_id next);

/* Does nothing unless there is a device, and it has a profile. */
static inline void profile_section(device *dev, section_id next)
{
    if (dev && dev->profile) profile_switch(dev, next);
}
