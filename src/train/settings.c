/* A run file's keys, as the settings that the engine takes. */
#include "train/settings.h"

optimizer_settings optimizer_settings_of(const moiety_run *run)
{
    return (optimizer_settings){(optimizer_kind)run->optimizer.name,
                                {run->optimizer.betas[0], run->optimizer.betas[1]},
                                run->optimizer.eps,
                                run->optimizer.momentum,
                                run->optimizer.weight_decay,
                                run->optimizer.clip,
                                run->optimizer.ema};
}

router_training router_training_of(const moiety_run *run, const model_spec *spec)
{
    return (router_training){run->router.capacity_factor,
                             run->router.drop_order == DROP_BY_PRIORITY, run->router.noise,
                             run_gives(run, "router.jitter") ? run->router.jitter : spec->jitter,
                             run->router.z_weight != 0};
}
