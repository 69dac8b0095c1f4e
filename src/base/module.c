/* Finding the libraries that are loaded only when needed. */
#include "base/module.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

/* Returns the path of the shared library that contains this code, or NULL if it is linked into a
 * program. */
static const char *own_library(void)
{
    static const char here = 0;
    Dl_info info;
    const bool in_library = dladdr(&here, &info) && info.dli_fname &&
                            strstr(info.dli_fname, "libmoiety") && strstr(info.dli_fname, ".so");
    return in_library ? info.dli_fname : NULL;
}

static file_path own_folder(void)
{
    const char *library = own_library();
    file_path path = {{0}};
    if (!realpath(library ? library : "/proc/self/exe", path.text)) return (file_path){"/"};
    *strrchr(path.text, '/') = '\0';
    return path;
}

file_path module_folder(void)
{
    const file_path own = own_folder();
    const char *relative_dir = own_library() ? "moiety" : MOIETY_LIBDIR_FROM_BINDIR "/moiety";
    const file_path installed = path_join(own.text, relative_dir);
    return path_is_folder(installed.text) ? installed : own;
}

file_path module_path(const char *name)
{
    const file_path beside = path_join(own_folder().text, name);
    return path_exists(beside.text) ? beside : path_join(module_folder().text, name);
}
