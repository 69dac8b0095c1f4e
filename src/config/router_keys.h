/* The config keys of the routers that scale their gates and can limit a token to some groups of
 * experts. The expert count and top_k of the spec must be set. */
#pragma once

#include "config/keys.h"

/* These read a `deepseek_router` and a `scaled_softmax_router` (see moe_parts). */
void read_deepseek_router(key_reader *r, model_spec *spec);
void read_scaled_softmax_router(key_reader *r, model_spec *spec);
