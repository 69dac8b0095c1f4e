/* Building error messages in the caller's buffer. */
#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static void write_at(moiety_error *err, size_t at, const char *format, va_list args)
{
    vsnprintf(err->message + at, sizeof err->message - at, format, args);
}

void error_set(moiety_error *err, const char *format, ...)
{
    if (!err) return;
    va_list args;
    va_start(args, format);
    write_at(err, 0, format, args);
    va_end(args);
}

void error_append(moiety_error *err, const char *format, ...)
{
    if (!err) return;
    va_list args;
    va_start(args, format);
    write_at(err, strlen(err->message), format, args);
    va_end(args);
}

void error_prefix(moiety_error *err, const char *format, ...)
{
    if (!err) return;
    const moiety_error rest = *err;
    va_list args;
    va_start(args, format);
    write_at(err, 0, format, args);
    va_end(args);
    error_append(err, ": %s", rest.message);
}

bool error_from_errno(moiety_error *err, const char *action, const char *path)
{
    const bool lacks_memory = errno == ENOMEM;
    char text[128];
    error_set(err, "cannot %s %s: %s", action, path, strerror_r(errno, text, sizeof text));
    return lacks_memory;
}
