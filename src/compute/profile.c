/* The profiler's section names, and its clock. */
#include "compute/profile.h"

#include "base/machine.h"

const char *section_name(section_id section)
{
    static const char *const names[SECTION_COUNT] = {
        [SECTION_EMBEDDING] = "embedding",
        [SECTION_NORMS] = "norms",
        [SECTION_PROJECTIONS] = "attention: projections",
        [SECTION_ATTENTION] = "attention: scores",
        [SECTION_ROUTING] = "routing and combining",
        [SECTION_EXPERTS_FORWARD] = "experts: forward",
        [SECTION_EXPERTS_BACKWARD] = "experts: backward",
        [SECTION_EXPERTS_GRADIENTS] = "experts: weight gradients",
        [SECTION_ACTIVATION] = "experts: activation",
        [SECTION_HEAD] = "head: GEMMs",
        [SECTION_LOSS] = "head: cross-entropy",
        [SECTION_ZERO] = "gradient reduction",
        [SECTION_GRADIENT_NORM] = "gradient norm",
        [SECTION_UPDATE] = "optimizer",
        [SECTION_WAITING] = "messages and waiting",
        [SECTION_VALIDATION] = "validation",
        [SECTION_SAVING] = "saving",
        [SECTION_OTHER] = "data loading, logging, other",
    };
    return names[section];
}

void profile_resume(profile *p)
{
    p->since = machine_seconds();
    p->waited_before = p->waited ? *p->waited : 0;
}

void profile_switch(device *dev, section_id next)
{
    profile *p = dev->profile;
    const bool inclusive = p->current == SECTION_VALIDATION || p->current == SECTION_SAVING;
    if (inclusive && next != SECTION_OTHER) return;
    dev->memory->download(dev, NULL, NULL, 0);
    const double since = p->since, waited_before = p->waited_before;
    profile_resume(p);
    const double waited = inclusive ? 0 : p->waited_before - waited_before;
    p->seconds[SECTION_WAITING] += waited;
    p->seconds[p->current] += p->since - since - waited;
    p->current = next;
}
