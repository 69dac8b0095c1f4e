/* Finding what a shell would have expanded in a path. */
#include "base/unexpanded.h"

#include "base/path.h"

#include <glob.h>
#include <stdio.h>
#include <string.h>

#define LETTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz_"

/* Returns the length of the shell expression that starts at `at`, or 0 if none starts there. */
static size_t expression_length(const char *path, const char *at)
{
    if (*at == '~' && at == path) return strcspn(at, "/");
    if (*at != '$') return 0;
    if (at[1] == '{' || at[1] == '(') {
        const char *end = strchr(at, at[1] == '{' ? '}' : ')');
        return end ? (size_t)(end - at) + 1 : strlen(at);
    }
    if (at[1] == '$') return 2;
    const size_t name = strspn(at + 1, LETTERS "0123456789");
    return name ? 1 + name : 0;
}

/* Looks up `path` as far as the first slash after `at`. Returns 0 if that exists, or else glob's
 * error. */
static int find_up_to(const char *path, const char *at)
{
    file_path start;
    snprintf(start.text, sizeof start.text, "%.*s", (int)(strchrnul(at, '/') - path), path);
    if (path_exists(start.text)) return 0;
    glob_t found = {0};
    const int error = glob(start.text, GLOB_NOSORT, NULL, &found);
    globfree(&found);
    return error;
}

moiety_status refuse_unexpanded(const char *path, moiety_error *err)
{
    for (const char *at = path; *at; at++) {
        const int length = (int)expression_length(path, at);
        const int error = length ? find_up_to(path, at) : 0;
        if (error == GLOB_NOSPACE) return FAIL_MEMORY(err);
        if (error)
            return REFUSE(err,
                          "%.300s has %.*s, which only a shell expands; write the path out, or "
                          "give it on the command line where the shell expands it",
                          path, length < 100 ? length : 100, at);
    }
    return MOIETY_OK;
}
