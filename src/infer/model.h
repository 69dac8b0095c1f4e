/* A trained model, loaded for measuring and generating. */
#pragma once

#include "base/file.h"
#include "formats/tokenizer.h"
#include "model/config.h"
#include "model/runner.h"

struct moiety_model {
    file_path folder;
    model_config config;
    tokenizer_kind tokenizer;
    int64_t trained_length; /* 0: unknown */
    device *dev;
    network net;
    store weights;
};

/* Plans and allocates a runner, or refuses with `mend` if it is too big. Free it even then. */
moiety_status model_open_runner(moiety_model *model, runner *r, runner_limits limits,
                                const char *mend, moiety_error *err);
