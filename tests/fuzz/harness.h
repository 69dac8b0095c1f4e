/* What the fuzz targets share.
 *
 * An input stands for a few files. A line `==> NAME <==` starts each but the first, and they are
 * written to an empty working directory. So a target reads them just as the command does. */
#pragma once

#include "base/buffer.h"
#include "base/file.h"
#include "base/text.h"

typedef struct {
    const char *const *names; /* that an input may give, up to a NULL; the first needs no line */
    const char *fixture;      /* a folder whose files lie beneath the input's, or NULL */
    /* Puts right what mutation would hardly ever hit, such as a checksum. May be NULL. */
    void (*complete)(const char *name, byte_buffer *file);
    void (*exercise)(void);
} fuzz_target;

extern const fuzz_target target; /* each program has its own */

#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Ends the program as a finding unless it holds. */
#define EXPECT(holds) ((holds) ? (void)0 : report_finding(#holds, __FILE__, __LINE__))
_Noreturn void report_finding(const char *what, const char *file, int line);

/* For every call that can fail, whose status then goes to `passes`. */
extern moiety_error problem;

/* A failure must be a refusal, with a message that has a mend. */
bool passes(moiety_status status);

void put_file(const char *name, const void *bytes, size_t size);
void put_text(const char *name, const char *text);

/* Where the `size` bytes at `at` are all '#', stores there the length of the rest of that line. */
void fill_length(byte_buffer *file, size_t at, size_t size);
