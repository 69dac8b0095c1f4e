/* The content of a set of data files: a token stream that can be split anywhere, and
 * prompt-completion examples; or else images. */
#pragma once

#include "base/range.h"
#include "data/images.h"
#include "data/stream.h"

typedef struct {
    range ids;      /* its range in the corpus's `example_ids` */
    int64_t prompt; /* how many of its ids are the prompt */
} example;

/* A zeroed struct is an empty corpus. */
typedef struct {
    token_stream stream, example_ids;
    example *examples;
    int64_t example_count;
    bool has_text; /* Some ids were tokenized from text, and not read from a token file. */
    image_set images;
} corpus;

static inline uint64_t examples_fingerprint(const corpus *c)
{
    return checksum_of(c->examples, (size_t)c->example_count * sizeof *c->examples,
                       stream_fingerprint(&c->example_ids));
}
