/* Declares the harness that all fuzz targets share.
 *
 * One fuzzer input encodes several files. A line `==> NAME <==` starts each file after the first.
 * The harness writes them to an empty working directory, so a target reads them as the command
 * does. */
#pragma once

#include "base/buffer.h"
#include "base/file.h"
#include "base/text.h"

typedef struct {
    const char *const *names; /* the NULL-terminated names of the files that an input may hold */
    const char *fixture;      /* a folder whose files are written before the input's, or NULL */
    /* Sets what random mutation would almost never get right, such as a checksum. May be NULL. */
    void (*fix_up)(const char *name, byte_buffer *file);
    void (*exercise)(void);
} fuzz_target;

extern const fuzz_target target; /* Each fuzz program defines this. */

#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Aborts, which libFuzzer reports as a finding, unless the condition is true. */
#define EXPECT(condition) ((condition) ? (void)0 : report_finding(#condition, __FILE__, __LINE__))
_Noreturn void report_finding(const char *what, const char *file, int line);

/* Pass this to every call that can fail, and pass the status of that call to `succeeded`. */
extern moiety_error last_error;

/* Returns whether `status` is MOIETY_OK. A failure is a finding, unless it blames the input and its
 * message gives a fix after a semicolon. */
bool succeeded(moiety_status status);

void write_file(const char *name, const void *bytes, size_t size);
void write_text(const char *name, const char *text);

/* If the `size` bytes at `at` are all '#', sets them to the length of the rest of the line. */
void fill_length(byte_buffer *file, size_t at, size_t size);
