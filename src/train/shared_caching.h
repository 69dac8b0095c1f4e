/* Filling the token cache on all ranks at once. */
#pragma once

#include "comm/hosts.h"
#include "data/source_file.h"
#include "train/sources.h"

/* Collective: divides the parts of the run's files that are not cached among the ranks, which wait
 * for each other without a time-out while any of them makes progress. `threads` is this rank's
 * share of its machine. */
moiety_status fill_cache(data_loader *loader, const moiety_run *run, const data_split *files,
                         moiety_comm *world, const host_info *host, int threads, moiety_error *err);
