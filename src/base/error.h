/* Error messages. The function that fails writes the message, and its callers pass the status
 * up. */
#pragma once

#include "moiety/moiety.h"

#define PRINTF_LIKE(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))

void error_set(moiety_error *err, const char *format, ...) PRINTF_LIKE(2);

/* error_append adds to the end of the message. error_prefix puts a location and a colon before
 * it. */
void error_append(moiety_error *err, const char *format, ...) PRINTF_LIKE(2);
void error_prefix(moiety_error *err, const char *format, ...) PRINTF_LIKE(2);

/* Writes "cannot <action> <path>: <errno's text>". Returns whether errno is ENOMEM. */
bool error_from_errno(moiety_error *err, const char *action, const char *path);

/* Each macro writes the message and evaluates to the status. */
#define FAIL(err, status, ...) (error_set(err, __VA_ARGS__), (moiety_status)(status))
#define REFUSE(err, ...) FAIL(err, MOIETY_BAD_INPUT, __VA_ARGS__)
#define DAMAGED(err, ...) FAIL(err, MOIETY_DAMAGED, __VA_ARGS__)
#define FAIL_MEMORY(err) FAIL(err, MOIETY_NO_MEMORY, "out of memory")
#define FAIL_IO(err, action, path)                                                                 \
    (error_from_errno(err, action, path) ? MOIETY_NO_MEMORY : MOIETY_IO_FAILED)
