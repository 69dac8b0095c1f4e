/* The profiler. Code names the section that it is about to enter, and that section is charged with
 * the time until other code names another. */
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
    SECTION_VALIDATION, /* Validation and saving include all sections entered within them. */
    SECTION_SAVING,
    SECTION_OTHER,
    SECTION_COUNT,
} section_id;

const char *section_name(section_id section);

struct profile {
    double seconds[SECTION_COUNT];
    section_id current;
    double since;
    const double *waited; /* A running total of the seconds spent on communication, or NULL. */
    double waited_before;
};

/* Restarts the clock, and charges no section with the time since the last switch. */
void profile_resume(profile *p);

/* Waits for the device's work so far, charges the current section, and enters `next`. */
void profile_switch(device *dev, section_id next);

/* Enters section `next`. It does nothing unless there is a device and it has a profile. */
static inline void profile_section(device *dev, section_id next)
{
    if (dev && dev->profile) profile_switch(dev, next);
}
