/* Dequantizing a wrapper's towers. A saved model has no quantization_config, so transformers would
 * take a tower's codes for its values. It never loads prediction layers, which stay as they are. */
#pragma once

#include "base/buffer.h"
#include "checkpoint/listing.h"

/* Replaces each FP8 tensor that has one of `prefixes`, and its scales, with its values in fp32.
 * Those lie in `floats`, which stands for a file that is added to the listing as its last. After
 * that, listing_find must not be used. Free `floats` even after a failure. */
moiety_status dequantize_towers(listing *l, byte_buffer *floats, const char *folder,
                                const char *prefixes, moiety_error *err);
