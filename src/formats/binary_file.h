/* Recognizing files that are not training data, such as PDFs and model weights. */
#pragma once

#include "base/error.h"

/* The parts of a file that show what it is. */
typedef struct {
    const char *path;
    const char *start; /* the first bytes of the content, after decompression */
    size_t size;
    char end[22]; /* the last bytes of the file as it is stored, after zeros if it is shorter */
} file_sample;

bool sample_starts_with(const file_sample *s, const char *magic, size_t size);
bool sample_ends_with(const file_sample *s, const char *magic, size_t size);
#define STARTS_WITH(sample, literal) sample_starts_with(sample, literal, sizeof(literal) - 1)
#define ENDS_WITH(sample, literal) sample_ends_with(sample, literal, sizeof(literal) - 1)

/* Refuses a file whose extension is that of an archive or of model weights. */
moiety_status refuse_binary_name(const char *path, moiety_error *err);

/* Refuses a file whose content is of a known kind. With `may_be_ids`, it takes only evidence that
 * raw token ids do not give by chance. */
moiety_status refuse_known_binary(const file_sample *s, bool may_be_ids, moiety_error *err);

/* Refuses a file whose content is not text in any common encoding. */
moiety_status refuse_unknown_binary(const file_sample *s, moiety_error *err);
