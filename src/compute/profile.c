/* Where the time goes. */
#include "compute/profile.h"

#include "base/machine.h"

const char *activity_name(activity what)
{
    static const char *const names[ACTIVITY_COUNT] = {
        [ON_EMBEDDING] = "embedding",
        [ON_NORMS] = "norms",
        [ON_PROJECTIONS] = "attention: projections",
        [ON_ATTENTION] = "attention: scores",
        [ON_ROUTING] = "routing and combining",
        [ON_EXPERTS_FORWARD] = "experts: forward",
        [ON_EXPERTS_BACKWARD] = "experts: backward",
        [ON_EXPERTS_GRADIENTS] = "experts: weight gradients",
        [ON_ACTIVATION] = "experts: activation",
        [ON_HEAD] = "head: products",
        [ON_LOSS] = "head: cross-entropy",
        [ON_SHARDS] = "adding up the ranks' gradients",
        [ON_GRADIENT_NORM] = "gradient norm",
        [ON_UPDATE] = "optimizer",
        [ON_WAITING] = "messages and waiting",
        [ON_VALIDATION] = "validation",
        [ON_SAVING] = "saving",
        [ON_THE_REST] = "data, log and the rest",
    };
    return names[what];
}

void profile_resume(profile *p)
{
    p->since = machine_seconds();
    p->waited_before = p->waited ? *p->waited : 0;
}

void profile_turn_to(device *dev, activity next)
{
    profile *p = dev->profile;
    const bool whole = p->current == ON_VALIDATION || p->current == ON_SAVING;
    if (whole && next != ON_THE_REST) return;
    dev->memory->download(dev, NULL, NULL, 0);
    const double since = p->since, waited_before = p->waited_before;
    profile_resume(p);
    const double waited = whole ? 0 : p->waited_before - waited_before;
    p->seconds[ON_WAITING] += waited;
    p->seconds[p->current] += p->since - since - waited;
    p->current = next;
}
