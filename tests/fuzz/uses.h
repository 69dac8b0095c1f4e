/* What a user goes on to do with files that were accepted. Sizes are kept to those that are quick.
 */
#pragma once

#include "harness.h"

/* Loads a run file, plans it, and takes a step and saves if the model is tiny. A run that names a
 * path outside the working directory is only loaded. */
void use_run(const char *path, const char *const *overrides, size_t override_count);

/* Small files for a run to name: text.txt, and images.npy with labels.npy. */
void put_data(void);

/* Opens ids, text or records, and cuts them into sequences. */
void use_corpus(const char *path, const char *tokenizer_name, const char *raw_type);

/* Finds a model's sizes from images and labels, and cuts the first and the last into patches. */
void use_images(const char *images, const char *labels);

/* Frees the findings of a tool, after checking them. */
void take_findings(moiety_status status, char **json);
