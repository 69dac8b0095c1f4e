/* All that some data files hold: a stream of ids to be cut anywhere, and examples that are each a
 * prompt with its completion; or else images. */
#pragma once

#include "base/range.h"
#include "data/images.h"
#include "data/stream.h"

typedef struct {
    range ids;      /* among all examples' */
    int64_t prompt; /* how many of them are the prompt's */
} example;

/* All zero is an empty one. */
typedef struct {
    token_stream stream, example_ids;
    example *examples;
    int64_t example_count;
    bool has_text; /* some ids are not as a file gave them */
    image_set images;
} corpus;

static inline uint64_t examples_fingerprint(const corpus *c)
{
    return checksum_of(c->examples, (size_t)c->example_count * sizeof *c->examples,
                       stream_fingerprint(&c->example_ids));
}
